"""Validation retraces code on shards, and compares it with the per-rank program."""
