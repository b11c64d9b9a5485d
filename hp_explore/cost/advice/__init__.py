"""Advice finds what causes a collective, and which change to the plan would remove it."""
