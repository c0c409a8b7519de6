"""`Graph`, the kinds of edges that it can hold, how it reads them, and the cache."""
