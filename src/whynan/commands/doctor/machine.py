"""`whynan doctor`: check this machine's environment and kernels, or compare two environments."""

from __future__ import annotations

import contextlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from whynan.backend import environment
from whynan.errors import UsageError
from whynan.incident.files import MIB, REPORT
from whynan.support.excerpts import describe_error, escape
from whynan.support.numbers import describe_size
from whynan.support.printout import Printout, columns

# Two saved environments are compared without torch, so everything that needs it is imported where it is used.
if TYPE_CHECKING:
    import torch

    from whynan.backend.private_names import NameCheck
    from whynan.commands.doctor.doctor import Checkup

MOST_FAILURES_SHOWN = 12
LARGEST_FILE = 32 * MIB
_LONGEST_CELL = 300


def examine(device_name: str | None) -> Printout:
    from whynan.backend import private_names
    from whynan.commands.doctor.doctor import FAILURES, check_device
    from whynan.commands.doctor.doctor_fit import Fit, judge_fit

    device = _choose_device(device_name)
    failure = _start(device)
    facts = environment.collect() | environment.driver()
    fits = judge_fit(facts)
    if failure:
        fits.append(Fit("problem", f"{device} could not be used: {failure}."))
    checkups = [] if failure else check_device(device)
    failed = [checkup for checkup in checkups if checkup.outcome in FAILURES]
    passed = sum(checkup.outcome == "ok" for checkup in checkups)
    problems = sum(fit.status == "problem" for fit in fits)
    name_checks = [checked for package in private_names.PACKAGES for checked in private_names.check(package)]
    is_known = not any(checked.missing for checked in name_checks)
    ok = not failed and not problems

    lines = _table("Environment", list(facts.items()))
    lines += _table("Driver, CUDA and card", [(fit.status, fit.text) for fit in fits])
    lines += _table("Private names that whynan relies on", _names_by_package(name_checks))
    if checkups:
        lines += _table(f"Kernels on {device}, forward and backward, against float64", _summary(checkups))
    if failed:
        rows = [(f"{c.family} in {c.dtype} ({c.case}): {c.detail}",) for c in failed[:MOST_FAILURES_SHOWN]]
        more = len(failed) - len(rows)
        lines += _table("Failures", rows + [(f"and {more} more; --json lists them all",)] * (more > 0))
    not_run = len(checkups) - passed - len(failed)
    counts = f"{passed} checks passed, {len(failed)} failed" + (f", {not_run} could not run" if not_run else "")
    lines.append(f"{'No fault found' if ok else 'This machine has a fault'}: {counts}.")
    if not is_known:
        lines.append("Some private names are missing, so the parts of whynan that need them may not work here.")
    results = {"fit": [asdict(fit) for fit in fits], "checks": [asdict(checkup) for checkup in checkups]}
    results["private_names"] = [checked._asdict() for checked in name_checks]
    return Printout(lines, {"ok": ok, "device": str(device), "environment": facts, **results}, ok)


def compare(paths: list[Path], device_name: str | None) -> Printout:
    """A single path is compared with this machine."""
    if len(paths) > 2:
        raise UsageError(f"--compare takes one or two paths, not {len(paths)}")
    sides = [(str(path), _saved_environment(path)) for path in paths]
    if len(sides) == 1:
        # A card is described only once it is in use. Without torch, the other facts can still be compared.
        with contextlib.suppress(ImportError):
            _start(_choose_device(device_name))
        # Saved output of `doctor` names the driver even where torch cannot use it; an incident does not.
        driver = {key: value for key, value in environment.driver().items() if key in sides[0][1]}
        sides.append(("this machine", environment.beside(sides[0][1]) | driver))
    (first_name, first), (second_name, second) = sides
    rows = environment.differences(first, second)
    if rows:
        lines = _table("The environments differ", [("", first_name, second_name), *rows])
    else:
        lines = [f"The environments agree on all {len(first)} recorded facts."]
    differences = [{"key": key, "first": a, "second": b} for key, a, b in rows]
    return Printout(lines, {"first": first_name, "second": second_name, "differences": differences})


def _saved_environment(path: Path) -> dict[str, str]:
    file = path / REPORT if path.is_dir() else path
    if not file.is_file():
        raise UsageError(f"{file} is not a file; give an incident folder or the output of `whynan doctor --json`")
    try:
        if file.stat().st_size > LARGEST_FILE:
            raise UsageError(f"{file} is larger than {describe_size(LARGEST_FILE)}, too large to be a report")
        document = json.loads(file.read_bytes())  # From bytes, since PowerShell's `>` writes UTF-16.
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from None
    except (ValueError, RecursionError):
        raise UsageError(f"{file} is not valid JSON") from None
    facts = document.get("environment") if isinstance(document, dict) else None
    if not isinstance(facts, dict) or not facts or not all(isinstance(value, str) for value in facts.values()):
        raise UsageError(f'{file} has no "environment" object of strings')
    return facts


def _table(title: str, rows: Sequence[Sequence[str]]) -> list[str]:
    # Escaped, since a saved environment is untrusted.
    return [
        title,
        *columns(([escape(cell[:_LONGEST_CELL], replacement="?") for cell in row] for row in rows), "  "),
        "",
    ]


def _choose_device(name: str | None) -> torch.device:
    import torch

    if name is None:
        name = next((kind for kind in ("cuda", "xpu", "mps") if getattr(torch, kind).is_available()), "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise UsageError(f"--device {name!r} is not a device; try cpu, cuda or cuda:1") from None
    try:
        module = torch.get_device_module(device)
    except RuntimeError:
        raise UsageError(f"--device {name}: this build of torch has no such device") from None
    if not module.is_available():
        raise UsageError(f"--device {name} is not available; `whynan doctor` alone says what is installed")
    if (device.index or 0) >= module.device_count():
        raise UsageError(f"--device {name} does not exist; this machine has {module.device_count()}")
    return device


def _start(device: torch.device) -> str | None:
    """Put the device to use, so that the environment describes it. Returns what went wrong, if anything."""
    import torch

    try:
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)
        torch.ones(1, device=device).item()
    except Exception as error:
        return describe_error(error)
    return None


def _names_by_package(name_checks: Sequence[NameCheck]) -> list[tuple[str, str]]:
    rows = []
    for package in dict.fromkeys(checked.package for checked in name_checks):
        own = [checked for checked in name_checks if checked.package == package]
        lacking = [(package, f"lacks {', '.join(each.missing)} (for {each.purpose})") for each in own if each.missing]
        rows += lacking or [(package, f"all there ({sum(each.total for each in own)})")]
    return rows


def _summary(checkups: Sequence[Checkup]) -> list[tuple[str, ...]]:
    cells: dict[str, dict[str, Counter[str]]] = {}
    for checkup in checkups:
        cells.setdefault(checkup.family, {}).setdefault(checkup.dtype, Counter())[checkup.outcome] += 1
    rows = [("", *dict.fromkeys(checkup.dtype for checkup in checkups))]
    for family, by_dtype in cells.items():
        counts = (", ".join(f"{count} {outcome}" for outcome, count in cell.items()) for cell in by_dtype.values())
        rows.append((family, *counts))
    return rows
