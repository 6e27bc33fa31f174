"""Find whynan's report in what a program printed, and measure it."""

import itertools
import math
import re

COLUMNS, MOST_ROWS = 100, 26


def screen_in(output):
    """From the headline to the report's last line."""
    lines = output.splitlines()
    starts = [at for at, line in enumerate(lines) if "whynan: " in line and lines[at + 1 : at + 2] == [""]]
    ends = [at for at, line in enumerate(lines) if line.startswith("Next: ") or "More: whynan show" in line]
    ends = [at for at in ends if "see the report above" not in lines[at]]
    if not (starts and ends):
        return output
    wrapped = itertools.takewhile(lambda line: re.match(r"  \S", line), lines[ends[-1] + 1 :])
    return "\n".join([*lines[starts[0] : ends[-1] + 1], *wrapped])


def rows_of(screen):
    """As a terminal wraps it, with the incident in its default folder."""
    screen = re.sub(r"\S*/incident-", ".whynan/incident-", screen)
    return sum(max(1, math.ceil(len(line) / COLUMNS)) for line in screen.splitlines())
