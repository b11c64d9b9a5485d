"""Which sizes, dtypes, modes and Python state the generated code is right for."""
