"""`convert`, `revert` and `compare`."""
