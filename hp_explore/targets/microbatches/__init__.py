"""Running a step in its microbatches, and comparing it with the unsharded, entire batch."""
