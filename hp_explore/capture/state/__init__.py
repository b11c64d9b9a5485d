"""The Python state that traced code reads and writes: attributes, closures and globals."""
