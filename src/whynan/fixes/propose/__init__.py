"""One module for each kind of fix. `table.py` says which are proposed for which cause."""
