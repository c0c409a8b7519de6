"""The mathematics, written over the two protocols in `protocols.py`."""
