"""A collective played hop by hop, with the values that are sent."""
