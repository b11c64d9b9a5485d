"""Pictures of a model under a plan: its tree, data flow and cost, and comparisons of plans."""
