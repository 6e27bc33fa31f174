"""The failing step as an operator tape that runs on another machine."""
