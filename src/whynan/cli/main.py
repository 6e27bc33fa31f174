"""The `whynan` command: pick a subcommand, or run a script."""

from __future__ import annotations

import argparse
import signal
import sys
from collections.abc import Sequence

from whynan import __version__
from whynan.cli import commands
from whynan.errors import USAGE_STATUS, UsageError
from whynan.source.writing import undo_unfinished
from whynan.support.messages import say

COMMANDS = {
    "run": (commands.run, "watch any command, such as torchrun"),
    "show": (commands.show, "print an incident again"),
    "fix": (commands.fix, "print the best fix as a patch, check it on the whole run, or apply it"),
    "resume": (commands.resume, "start the job again from its saved state or its last good checkpoint"),
    "rerun": (commands.rerun, "run the script again, watching the failing step in full"),
    "replay": (commands.replay, "reproduce an incident without the user's code or data"),
    "export": (commands.export, "pack an incident for a bug report"),
    "explain": (commands.explain, "describe a cause and its usual cures"),
    "scan": (commands.scan, "check a dataset before training"),
    "inspect": (commands.inspect, "show where the bad values in a tensor file lie"),
    "headroom": (commands.headroom, "rank what is closest to failing in a healthy job"),
    "doctor": (commands.doctor, "check this machine's kernels and environment"),
    "demo": (commands.demo, "diagnose a small built-in failure"),
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments == ["--version"]:
        print(f"whynan {__version__}")
        return 0
    if arguments and arguments[0] in COMMANDS:
        name = arguments.pop(0)
        command, purpose = COMMANDS[name]
        parser = argparse.ArgumentParser(prog=f"whynan {name}", description=purpose, allow_abbrev=False)
    else:
        command, parser = commands.script, _script_parser()
    undo_unfinished()
    try:
        return command(parser, arguments)
    except UsageError as error:
        say(str(error))
        return USAGE_STATUS
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _script_parser() -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        prog="whynan",
        usage="whynan [options] (SCRIPT | -m MODULE) [args ...]\n       whynan COMMAND ...",
        description="Run a PyTorch script unchanged, and explain the first NaN or Inf that harms it.",
        epilog="commands:\n" + "\n".join(f"  {name:10}{purpose}" for name, (_, purpose) in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
