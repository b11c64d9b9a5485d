"""Recording one call: proxy tensors, shape propagation, and in-place writes as new values."""
