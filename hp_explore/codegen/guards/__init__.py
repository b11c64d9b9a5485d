"""Finds the sizes, dtypes, modes and Python state that the generated code is right for."""
