"""Which releases of torch whynan runs on. Checked before anything touches torch's private names."""

from __future__ import annotations

import re

from whynan.errors import UsageError

OLDEST, NEWEST_TESTED = (2, 6), (2, 16)


def require(version: str) -> None:
    if _release(version) < OLDEST:
        raise UsageError(f"torch {version} is too old; whynan needs {'.'.join(map(str, OLDEST))} or newer")


def is_untested(version: str) -> bool:
    return _release(version) > NEWEST_TESTED


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])
