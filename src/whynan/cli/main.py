"""The `whynan` command: pick a subcommand, or run a script."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

from whynan import __version__
from whynan.errors import USAGE_STATUS, UsageError

# Each is a module of this package with `add_arguments(parser)` and `run(options) -> int`.
# Only the chosen one is imported, so that launching a script stays quick.
COMMANDS = {
    "run": "watch any command, such as torchrun",
    "show": "print an incident again",
    "rerun": "run the script again, watching the failing step in full",
    "replay": "reproduce an incident without the user's code or data",
    "export": "pack an incident for a bug report",
    "explain": "describe a cause and its usual cures",
    "scan": "check a dataset before training",
    "inspect": "show where the bad values in a tensor file lie",
    "headroom": "rank what is closest to failing in a healthy job",
    "doctor": "check this machine's kernels and environment",
    "demo": "diagnose a small built-in failure",
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments == ["--version"]:
        print(f"whynan {__version__}")
        return 0
    if arguments and arguments[0] in COMMANDS:
        name = arguments.pop(0)
        parser = argparse.ArgumentParser(prog=f"whynan {name}", description=COMMANDS[name], allow_abbrev=False)
    else:
        name, parser = "script", _script_parser()
    try:
        command = importlib.import_module(f"whynan.cli.{name}")
        command.add_arguments(parser)
        return int(command.run(parser.parse_args(arguments)))
    except UsageError as error:
        print(f"whynan: {error}", file=sys.stderr)
        return USAGE_STATUS
    except KeyboardInterrupt:
        return 130


def _script_parser() -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        prog="whynan",
        usage="whynan [options] (SCRIPT | -m MODULE) [args ...]\n       whynan COMMAND ...",
        description="Run a PyTorch script unchanged, and explain the first NaN or Inf that harms it.",
        epilog="commands:\n" + "\n".join(f"  {name:10}{purpose}" for name, purpose in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
