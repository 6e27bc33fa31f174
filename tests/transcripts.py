"""Read the commands in a page's `console` blocks, and compare what the page quotes with what they print."""

import math
import re
import shlex

LEFT_OUT = "..."
_DECIMAL = re.compile(r"(\d+\.\d+)")
# Only a slow machine prints these.
_PROGRESS = re.compile(r"whynan: .* s into the diagnosis\)")


def commands_in(page):
    """Each as its words, and the lines that are quoted below it."""
    commands = []
    for block in re.findall(r"```console\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
        for line in block.splitlines():
            if line.startswith("$ "):
                commands.append((shlex.split(line[2:], comments=True), []))
            else:
                commands[-1][1].append(line)
    return commands


def is_quoted(quoted, output):
    """Whether those lines are the whole output, but for what `...` leaves out, an incident's name and last digits."""
    return _matches(quoted, [line for line in output.splitlines() if not _PROGRESS.fullmatch(line)])


def _matches(quoted, printed):
    if not quoted:
        return not printed
    if quoted[0] == LEFT_OUT:
        return any(_matches(quoted[1:], printed[start:]) for start in range(len(printed) + 1))
    return bool(printed) and _is_same_line(quoted[0], printed[0]) and _matches(quoted[1:], printed[1:])


def _is_same_line(quoted, printed):
    (words, numbers), (printed_words, printed_numbers) = _parts(quoted), _parts(printed)
    pairs = zip(numbers, printed_numbers, strict=False)
    return words == printed_words and all(math.isclose(*pair, rel_tol=0.03) for pair in pairs)


def _parts(line):
    """A shorter number moves its column, so runs of spaces count as one."""
    line = re.sub(r"incident-[\d-]+", "incident", " ".join(line.split()))
    parts = _DECIMAL.split(line)
    return parts[::2], [float(number) for number in parts[1::2]]
