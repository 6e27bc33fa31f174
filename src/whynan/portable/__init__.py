"""The failing step as a stored trace that runs on another machine. Its files are tape.json and tape.safetensors."""

from whynan.portable.writer import write

__all__ = ["write"]
