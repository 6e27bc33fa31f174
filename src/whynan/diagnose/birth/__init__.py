"""Where the bad value was born, and why."""
