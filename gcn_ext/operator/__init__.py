"""`Operator`: how its matrix is prepared, which route a product takes, and the gradients."""
