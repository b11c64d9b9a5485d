"""The patcher edits the user's own `forward`: it inserts collectives and localises sizes."""
