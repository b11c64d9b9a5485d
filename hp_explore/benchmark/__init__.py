"""Measures the attached devices, and fits a hardware description to them."""
