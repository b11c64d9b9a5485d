"""The `distributed` and `compiled` targets, which run the exported file on a process per rank."""
