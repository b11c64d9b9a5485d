"""The text of the exported file."""
