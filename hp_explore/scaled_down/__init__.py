"""A scaled-down model: the same calls on smaller tensors, for a model that is too large to run."""
