"""How the failing step differs from the earlier ones, and when the trouble began."""
