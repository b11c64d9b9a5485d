"""One writer for each other tool's format."""
