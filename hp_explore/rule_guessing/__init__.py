"""A rule for an operator that has none, guessed from experiments on the real operator."""
