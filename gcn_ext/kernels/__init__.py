"""The prepared graph operator: its product, its gradients and its cache."""
