"""Pictures of meshes and layouts. They load no torch."""
