"""Values, calls, reshards and imports as Python source."""
