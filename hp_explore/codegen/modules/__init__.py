"""The per-rank program, cut into calls of modules."""
