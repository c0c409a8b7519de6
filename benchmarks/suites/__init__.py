"""One module for each table of results. `run.py` says what a suite must define."""
