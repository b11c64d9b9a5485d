"""Plans that the user did not have to write: presets and search."""
