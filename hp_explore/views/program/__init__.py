"""Pictures of a per-rank program: its tensors, steps, code and verdict."""
