"""HTML and SVG elements, colours, and wording of numbers."""
