"""An error of whynan's own never reaches the user's program. `WHYNAN_DEBUG` shows those that were swallowed."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator


def note_swallowed() -> None:
    """For the error being handled. `WHYNAN_DEBUG=1` prints it, and an absolute path there names a file to add it to."""
    destination = os.environ.get("WHYNAN_DEBUG", "")
    if not destination:
        return
    import traceback  # Not at the top: this module is loaded at the start of every Python of a run.

    if not os.path.isabs(destination):
        traceback.print_exc()
    elif not _is_of_the_machine(sys.exception()):
        with contextlib.suppress(OSError), open(destination, "a", encoding="utf-8") as file:
            traceback.print_exc(file=file)


@contextlib.contextmanager
def swallowing() -> Iterator[None]:
    """For work that a report can do without."""
    try:
        yield
    except Exception:
        note_swallowed()


def _is_of_the_machine(error: BaseException | None) -> bool:
    """A full disk, a lack of memory, a lost device or an interrupt is no mistake of whynan's."""
    signs = ("out of memory", "can't allocate memory", "CUDA error")
    return isinstance(error, OSError | MemoryError) or any(sign in str(error) for sign in signs)
