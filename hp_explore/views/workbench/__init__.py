"""Pictures of a whole model under a plan: its tree, data flow, cost and rivals."""
