"""Training programs that are drawn from a seed, so that their truth is known by construction."""
