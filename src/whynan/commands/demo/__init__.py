"""A small training script with a real fault, for `whynan demo`."""
