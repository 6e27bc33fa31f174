"""Apart from the diagnosis itself, which a healthy run never loads."""

import enum


class Knowledge(enum.IntEnum):
    """How much a rank has found. The one that knows most writes the report."""

    NONE = 0
    # A value that arrived bad, which may be another rank's doing.
    ARRIVAL = 1
    BIRTH = 2
