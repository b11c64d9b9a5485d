"""Validation retraces a generated `forward` on shards and compares it with the steps."""
