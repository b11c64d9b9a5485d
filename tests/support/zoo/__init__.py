"""Tiny models of other libraries, and the verdict on a preset of each."""
