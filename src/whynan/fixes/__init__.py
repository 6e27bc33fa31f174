"""Propose fixes that fit the cause, and try each on the failing step."""
