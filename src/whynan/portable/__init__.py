"""The failing step as an operator tape that runs on another machine."""

from whynan.portable.writer import write

__all__ = ["write"]
