"""Check a dataset, item by item, before training on it."""

from whynan.commands.scan.pipeline import scan

__all__ = ["scan"]
