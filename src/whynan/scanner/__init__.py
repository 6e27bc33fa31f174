"""Check a dataset, item by item, before training on it."""

from whynan.scanner.pipeline import scan
from whynan.scanner.results import KINDS, Finding, FlaggedItem, ScanResult

__all__ = ["KINDS", "Finding", "FlaggedItem", "ScanResult", "scan"]
