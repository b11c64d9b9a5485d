"""Standard plans: those that a few degrees describe, as trainers' settings do."""
