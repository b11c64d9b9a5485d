"""The passes that make the per-rank program. `partition.py` runs them in order."""
