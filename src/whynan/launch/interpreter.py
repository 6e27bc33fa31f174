"""Which Python runs a script, and whether whynan can get into the one that a command starts."""

from __future__ import annotations

import itertools
import os
import re
import shutil
import sys
import sysconfig

from whynan.errors import UsageError

# pipx and `uv tool` leave one of these in the environment that they make for a program.
_TOOL_RECEIPTS = ("pipx_metadata.json", "uv-receipt.toml")
_PYTHON = re.compile(r"python[\d.]*t?(\.exe)?$")
_RESETS_PATH = re.compile(r"(?m)^[^#\n]*?\b(?:unset PYTHONPATH|PYTHONPATH=(?!.*\$\{?PYTHONPATH))")
_SCRIPT_BYTES = 1 << 16


def is_installed_apart() -> bool:
    return any(os.path.exists(os.path.join(sys.prefix, name)) for name in _TOOL_RECEIPTS)


def for_scripts() -> str:
    """A tool's own environment has none of the script's packages, so the shell's Python is meant then."""
    if not is_installed_apart():
        return sys.executable
    if (found := shutil.which("python") or shutil.which("python3")) is None:
        raise UsageError("there is no `python` on PATH. Name yours: whynan run -- /path/to/python train.py")
    return found


def refuse_if_unreachable(command: list[str]) -> None:
    """whynan gets in through PYTHONPATH, or else through the .pth file in the environment where it is installed."""
    position = next((at for at, word in enumerate(command) if _PYTHON.match(os.path.basename(word))), None)
    python = "python" if position is None else command[position]
    words = [] if position is None else command[position + 1 :]
    options = itertools.takewhile(lambda word: word.startswith("-") and word not in ("-m", "-c"), words)
    flags = "".join(word for word in options if re.fullmatch("-[bBdEiIOPqRsSuvx]+", word))
    if "S" in flags:
        raise UsageError("`python -S` runs no start-up hook, so whynan cannot get in. Run the command without -S.")
    if os.path.basename(command[0]) == "env" and not {"-i", "--ignore-environment"}.isdisjoint(command[1:position]):
        raise UsageError("`env -i` drops the variables that start whynan. Put it first: env -i ... whynan run -- ...")
    if _has_start_up_file(python):
        return
    install = f"or install whynan into that environment: {python} -m pip install whynan"
    if flag := next((flag for flag in "IE" if flag in flags), None):
        raise UsageError(f"`python -{flag}` ignores PYTHONPATH, by which whynan gets in. Drop -{flag}, {install}")
    for word in command[:position]:
        if _RESETS_PATH.search(_text_of_script(word) or word):
            mend = "Keep the old value, as in PYTHONPATH=yours:$PYTHONPATH"
            raise UsageError(f"{word} replaces PYTHONPATH, by which whynan gets in. {mend}, {install}")


def _has_start_up_file(python: str) -> bool:
    is_ours = os.path.dirname(os.path.abspath(shutil.which(python) or python)) == os.path.dirname(sys.executable)
    return is_ours and os.path.exists(os.path.join(sysconfig.get_path("purelib"), "whynan_start.pth"))


def _text_of_script(word: str) -> str:
    if not (word.endswith((".sh", ".bash")) and os.path.isfile(word) and os.access(word, os.R_OK)):
        return ""
    with open(word, encoding="utf-8", errors="replace") as file:
        return file.read(_SCRIPT_BYTES)
