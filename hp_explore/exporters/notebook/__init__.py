"""The notebook export."""
