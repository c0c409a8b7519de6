"""Features times a weight matrix, and sums of scaled features."""
