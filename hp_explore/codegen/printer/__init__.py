"""The printer writes a new function from the steps, where the user's source cannot be kept."""
