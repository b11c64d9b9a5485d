"""The solver, which chooses how one call is sharded from its rule and its operands' layouts."""
