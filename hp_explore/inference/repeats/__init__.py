"""Repeated layers that a plan treats alike are inferred once, and their steps copied."""
