"""Check a dataset, item by item, before training on it."""

from whynan.commands.scan.pipeline import scan
from whynan.commands.scan.results import KINDS, Finding, FlaggedItem, ScanResult

__all__ = ["KINDS", "Finding", "FlaggedItem", "ScanResult", "scan"]
