"""Ways in for those who cannot put `whynan` in front of their command."""
