"""The check of a run against the unsharded answer."""
