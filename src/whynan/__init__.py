"""Find where a NaN was born in a PyTorch run, why, and what fixes it."""

__version__ = "0.1.0"
