"""Run a taped step again, operator by operator, and leave the program as it was found."""
