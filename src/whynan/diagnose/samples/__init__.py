"""Which samples are responsible, and what they hold."""
