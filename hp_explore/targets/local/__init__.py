"""The `local` target, which runs every rank in this process."""
