"""The part that runs on every step: a coarse tape of the step, and cheap checks at each update."""
