"""The subcommands. Each adds its arguments to `parser`, parses `words`, and returns the exit status.

Each imports what only it needs, so that launching a script stays quick and an incident opens without torch.
"""

from __future__ import annotations

import argparse
import dataclasses
import os
import sys
from argparse import ArgumentParser
from contextlib import redirect_stdout
from pathlib import Path

from whynan import config
from whynan.cli import output
from whynan.errors import UsageError
from whynan.launch import interpreter, launcher
from whynan.support.excerpts import printable
from whynan.support.messages import say
from whynan.support.printout import Printout


def script(parser: ArgumentParser, words: list[str]) -> int:
    config.add_flags(parser)
    options, command = _parse_with_script(parser, words)
    return launcher.launch(command, config.from_flags(options))


def run(parser: ArgumentParser, words: list[str]) -> int:
    config.add_flags(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the command, after --")
    options = parser.parse_args(words)
    if not (command := _after_separator(options.command)):
        raise UsageError("name a command, as in: whynan run -- torchrun --nproc-per-node 2 train.py")
    return launcher.launch(command, config.from_flags(options))


def show(parser: ArgumentParser, words: list[str]) -> int:
    from whynan.incident import store, strict_json
    from whynan.report import terminal

    form = parser.add_mutually_exclusive_group()
    form.add_argument("--full", action="store_true", help="every stop, experiment and fix, with its code")
    form.add_argument("--json", action="store_true", help="print report.json")
    form.add_argument("--open", action="store_true", help="open the page in a browser")
    options, folder = _parse_with_incident(parser, words)
    report = store.read_report(folder)
    if options.json:
        output.print_json(strict_json.plain(report), indent=1)
    elif options.open:
        from whynan.commands.fix.choose import unchanged_files
        from whynan.launch.reruns import own_job_of
        from whynan.report import page, previews

        # Rendered again: the page inside an untrusted incident could hold anything.
        files = unchanged_files(own_job_of(folder))
        output.open_in_browser(page.render(report, previews.load(folder), store.as_argument(folder), files))
    else:
        unfinished = "" if store.is_complete(folder) else "This incident was not written to its end."
        screen = terminal.Screen(report, options.full, incident=store.as_argument(folder))
        terminal.show(screen.whole(unfinished), sys.stdout)
    return 0


def fix(parser: ArgumentParser, words: list[str]) -> int:
    from whynan.commands.fix.choose import STEPS, Request, choose_patch, list_candidates

    parser.add_argument("--check", action="store_true", help="try the patch on the job, leaving your files alone")
    parser.add_argument("--apply", action="store_true", help="write the patch into your files")
    parser.add_argument(
        "--steps", type=int, metavar="N", help=f"check N updates past the failure (default: {STEPS}, or to a near end)"
    )
    parser.add_argument("--list", action="store_true", help="number the candidates for a patch")
    parser.add_argument("--pick", type=int, metavar="N", help="consider only that candidate")
    parser.add_argument("--trust", action="store_true", help="act on an incident that you did not make here")
    _add_unfenced(parser)
    options, folder = _parse_with_incident(parser, words)
    if options.list:
        output.print_lines(lines := list_candidates(folder))
        return 0 if lines else 1
    request = Request(options.check, options.apply, options.steps, options.pick, options.trust, options.unfenced)
    if (patch := choose_patch(folder, request)) is None:
        return 1
    if not patch.files:
        if options.apply:
            say("this fix is a change of the command line, so nothing was written.")
        return 1 if options.apply else 0
    if options.apply:
        patch.write()
    output.print_bytes(patch.diff())
    if options.apply:
        say(f"changed {', '.join(printable(os.path.relpath(path)) for path in patch.files)}.")
    elif patch.base() != Path.cwd():
        say(f"the paths in this patch count from {printable(patch.base())}.")
    return 0


def rerun(parser: ArgumentParser, words: list[str]) -> int:
    from whynan.commands.rerun import rerun_incident

    parser.add_argument("--from-step", type=int, metavar="N", help="watch in full from this step on")
    parser.add_argument("--out", metavar="DIR", help="where the new incident goes (default: beside the old one)")
    parser.add_argument(
        "--trust", action="store_true", help="run the command of an incident that you did not make here"
    )
    _add_unfenced(parser)
    options, folder = _parse_with_incident(parser, words, "an incident folder")
    return rerun_incident(folder.absolute(), options.from_step, options.out, options.trust, options.unfenced)


def resume(parser: ArgumentParser, words: list[str]) -> int:
    from whynan.commands.resume import Options, resume_job

    parser.usage = "whynan resume [options] [INCIDENT] [-- COMMAND ...]"
    parser.add_argument("--force", action="store_true", help="go on although the code and its settings are the same")
    parser.add_argument("--trust", action="store_true", help="run the job of an incident that you did not make here")
    _add_unfenced(parser)
    config.add_flags(parser)
    own = words[: words.index("--")] if "--" in words else words
    options, folder = _parse_with_incident(parser, own, "an incident folder")
    # A new incident goes beside the old one.
    options.out = options.out or folder.parent
    request = Options(config.from_flags(options), words[len(own) + 1 :], options.force, options.trust, options.unfenced)
    return resume_job(folder.absolute(), request)


def replay(parser: ArgumentParser, words: list[str]) -> int:
    from whynan.commands.replay import replay_incident

    dtypes = ("float16", "bfloat16", "float32", "float64")
    parser.add_argument("--json", action="store_true", help="print the outcome as JSON")
    parser.add_argument("--device", help="run on this device instead of the recorded one, such as cpu or cuda:0")
    parser.add_argument("--dtype", choices=dtypes, help="hold every floating-point tensor in this type")
    parser.add_argument(
        "--max-memory",
        type=float,
        metavar="GIB",
        help="refuse a stored step that needs more memory than this (default: 4)",
    )
    options, folder = _parse_with_incident(parser, words)
    printout = replay_incident(folder, options.incident, options.device, options.dtype, options.max_memory)
    return output.finish(printout, options.json, indent=1)


def export(parser: ArgumentParser, words: list[str]) -> int:
    from whynan.commands.export import export_incident

    parser.add_argument("--no-tensors", action="store_true", help="leave out all weights and training data")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path(), metavar="DIR", help="where to write (default: this folder)"
    )
    options, folder = _parse_with_incident(parser, words)
    output.print_lines(export_incident(folder, options.output, with_tensors=not options.no_tensors))
    return 0


def explain(parser: ArgumentParser, words: list[str]) -> int:
    from whynan.report.explain import explain_cause

    parser.add_argument("cause", nargs="*", metavar="CAUSE", help="a cause as a report names it; none lists them all")
    output.print_lines(explain_cause(" ".join(parser.parse_args(words).cause)))
    return 0


def scan(parser: ArgumentParser, words: list[str]) -> int:
    from whynan.channel.plan import REHEARSAL_VARIABLE
    from whynan.commands.scan import pipeline
    from whynan.commands.scan.rehearsed import rehearse_scan
    from whynan.commands.scan.user_code import names_attribute
    from whynan.scanner import KINDS

    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="a training script, a file, a folder, or a Dataset or DataLoader as module:attribute or file.py:attribute",
    )
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="SOURCE is a module to run, as python -m does"
    )
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="a script's own arguments")
    parser.add_argument(
        "--workers", type=int, metavar="N", help="worker processes; 0 loads in this one (default: one a core, up to 8)"
    )
    parser.add_argument("--limit", type=int, metavar="N", help="stop after the first N items")
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="NAME",
        help=f"leave out a field, or a kind of finding: {', '.join(KINDS)}; may be repeated",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=pipeline.DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="give up on an item that takes longer to load (default: %(default)g)",
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="seed for random augmentation (default: 0)")
    parser.add_argument(
        "--max-listed",
        type=int,
        default=pipeline.DEFAULT_MAX_LISTED,
        metavar="N",
        help="keep at most N items for each finding; all are counted (default: %(default)s)",
    )
    parser.add_argument("--all", action="store_true", help="print every kept item, not five for each finding")
    parser.add_argument(
        "--no-progress", dest="progress", action="store_false", help="show no progress on standard error"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    _add_unfenced(parser)
    options = vars(parser.parse_args(words))
    source, arguments = options["source"], options["arguments"]
    is_module = options["is_module"]
    is_script = is_module or source.endswith(".py")
    if arguments and not is_script:
        # Only a script has arguments of its own. After any other source they are whynan's options.
        options = vars(parser.parse_args([*words[: -len(arguments) - 1], *arguments, source]))
        if options["arguments"]:
            raise UsageError("scan one source at a time")
    as_json, lists_all, allows_unfenced = options.pop("json"), options.pop("all"), options.pop("unfenced")
    if is_script and interpreter.is_installed_apart():
        raise UsageError("a script is scanned inside its own environment: python -m pip install whynan")
    is_code = is_module or (os.path.isfile(source) if is_script else names_attribute(source))
    if is_code and REHEARSAL_VARIABLE not in os.environ:
        return rehearse_scan(words, allows_unfenced)
    del options["source"], options["arguments"], options["is_module"]
    # What the user's module prints must not end up in the report.
    with redirect_stdout(sys.stderr):
        if is_script:
            from whynan.commands.scan.scripts import scan_script

            results = scan_script(source, arguments, lambda split: pipeline.scan(split, **options), is_module)
            document = {"splits": list(map(dataclasses.asdict, results))}
        else:
            results = [pipeline.scan(source, **options)]
            document = dataclasses.asdict(results[0])
    text = "\n\n".join(result.text(None) if lists_all else result.text() for result in results)
    return output.finish(Printout([text], document, all(result.is_clean for result in results)), as_json)


def inspect(parser: ArgumentParser, words: list[str]) -> int:
    from whynan.commands.inspect import BatchAxis, inspect_file

    def batch_axis(text: str) -> BatchAxis:
        try:
            return "auto" if text == "auto" else None if text == "none" else int(text)
        except ValueError:
            raise argparse.ArgumentTypeError("give a whole number or `none`") from None

    parser.add_argument(
        "file", type=Path, metavar="FILE", help="a checkpoint or its folder, an array, an image or a table"
    )
    parser.add_argument("--key", metavar="GLOB", help="look only at tensors with a matching name, such as 'encoder.*'")
    parser.add_argument(
        "--batch-axis",
        type=batch_axis,
        default="auto",
        metavar="N|none",
        help="the axis that counts samples (default: 0 for an unnamed array of four or more axes, otherwise none)",
    )
    parser.add_argument("--all", action="store_true", help="list every tensor, finite ones too")
    parser.add_argument("--json", action="store_true", help="print every tensor as JSON")
    options = parser.parse_args(words)
    ascii_only = "utf" not in output.encoding().lower()
    printout = inspect_file(options.file, options.key, options.batch_axis, options.all, ascii_only)
    return output.finish(printout, options.json)


def headroom(parser: ArgumentParser, words: list[str]) -> int:
    from whynan.commands.headroom import survey_job

    parser.add_argument("--steps", type=int, default=5, metavar="N", help="end the script after N updates (default: 5)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every finding to FILE")
    _add_unfenced(parser)
    options, command = _parse_with_script(parser, words)
    return survey_job(command, options.steps, options.json, options.unfenced)


def doctor(parser: ArgumentParser, words: list[str]) -> int:
    from whynan.commands.doctor.machine import compare, examine

    parser.add_argument("--device", help="the device to check (default: the accelerator if there is one, else cpu)")
    parser.add_argument("--json", action="store_true", help="print JSON, which --compare can read later")
    parser.add_argument(
        "--compare",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="compare two environments, or one with this machine; each is saved --json output or an incident folder",
    )
    options = parser.parse_args(words)
    printout = compare(options.compare, options.device) if options.compare else examine(options.device)
    return output.finish(printout, options.json)


def demo(parser: ArgumentParser, words: list[str]) -> int:
    from whynan.commands.demo.run import run_demo

    parser.add_argument("--out", metavar="DIR", help="where the incident goes (default: .whynan)")
    return run_demo(parser.parse_args(words).out)


def _parse_with_incident(
    parser: ArgumentParser, words: list[str], accepted: str = "a folder or an archive"
) -> tuple[argparse.Namespace, Path]:
    """The options, and the folder of the incident that they name."""
    from whynan.incident import store

    parser.add_argument("incident", nargs="?", type=Path, help=f"{accepted} (default: the newest incident)")
    options = parser.parse_args(words)
    folder = store.locate(options.incident, config.load().out)
    if options.incident is None or (options.incident.is_dir() and folder != options.incident):
        # It may be another job's, or an old one if the last fault could not be written.
        say(f"using the newest incident, {printable(store.as_argument(folder), 1000)}{_age_of(folder)}.")
    return options, folder


def _age_of(incident: Path) -> str:
    from whynan.incident import retention

    made = retention.moment_of(incident.name)
    return "" if made is None else f", of {made.astimezone():%Y-%m-%d %H:%M}"


def _add_unfenced(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--unfenced", action="store_true", help="where the system cannot fence in native writes, run without asking"
    )


def _parse_with_script(parser: ArgumentParser, words: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """The options, and the command that runs the script or module that they name."""
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its own arguments")
    options = parser.parse_args(words)
    if options.module:
        return options, [interpreter.for_scripts(), "-m", *options.module, *options.script]
    if not (arguments := _after_separator(options.script)):
        raise UsageError("name a script, as in: whynan train.py. `whynan --help` lists the commands.")
    path = arguments[0]
    if path != "-" and not os.path.exists(path):
        is_word = os.sep not in path and "." not in path
        hint = f" For another program: whynan run -- {path} ..." if is_word else ""
        raise UsageError(f"there is no script{' or command' if is_word else ''} {path}.{hint}")
    return options, [interpreter.for_scripts(), *arguments]


def _after_separator(words: list[str]) -> list[str]:
    """argparse leaves `--` at the start of a remainder."""
    return words[1:] if words[:1] == ["--"] else words
