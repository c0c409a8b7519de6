"""Products on plain tensors. They know of no graph."""
