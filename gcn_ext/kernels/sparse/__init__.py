"""Sparse matrices times dense features, without gradients."""
