"""The per-rank program, grouped into module calls."""
