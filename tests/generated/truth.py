"""Compare a report, and its screen, with what the program was built to do."""

from pathlib import Path

import screens

from generated import data_code

TRAIL_LIMIT = 8
_MODULES = {"nested module": "gate", "hook": "encoder"}
# The causes that are blamed on another line than the expression's.
_MARKS_OF_CAUSES = {
    "bad-input": ("arrival",),
    "ragged-batch": ("arrival",),
    "bad-state": ("load",),
    "divergence": ("layer", "loss"),
    "outlier-sample": ("arrival", "birth"),
    "bad-update": ("optimizer",),
}


def place_of(entry):
    return Path(entry["file"]).name, entry["line"]


def birth_lines(program):
    marks = _MARKS_OF_CAUSES.get(program.design.mechanism.cause, ("birth",))
    return {line for mark in marks for line in program.lines[mark]}


def phase_of(design):
    """None where the design does not decide it."""
    is_stored = design.is_ahead or design.mechanism.cause == "uninitialized"
    if design.mechanism.is_spike or design.mechanism.cause == "divergence":
        return None
    if design.is_ahead and design.source == "data":
        return "data"
    if is_stored:
        return "forward" if design.route == "cache" else "setup"
    return design.mechanism.phase


def iteration_of(design):
    """None where the design does not decide it."""
    if design.mechanism.cause == "divergence" or is_born_into_a_cache(design):
        return None
    if is_fetched_ahead(design):
        return max(0, design.iteration - 1) if design.updates else design.iteration
    return 0 if is_at_set_up(design) else design.iteration


def is_born_into_a_cache(design):
    """The first step fills the cache, and a later one reads its bad element."""
    return design.route == "cache" and (design.is_ahead or design.mechanism.cause == "uninitialized")


def is_fetched_ahead(design):
    """Lightning reads a loader of unknown length one batch ahead, so the crash comes a step early."""
    is_such_a_loader = (design.mechanism.cause, design.loop, design.data) == ("ragged-batch", "Lightning", "iterable")
    return is_such_a_loader and design.age != "evaluation"


def is_at_set_up(design):
    """A NaN in a checkpoint is a fault only once it is used."""
    return phase_of(design) == "setup" and design.mechanism.cause != "bad-state"


def mistakes_in(program, report, screen):
    """By field."""
    design, birth, phase = program.design, report["birth"], phase_of(program.design)
    is_own_expression = birth_lines(program) == program.lines["birth"] and design.mechanism.cause != "uninitialized"
    stage = "setup" if is_at_set_up(design) else "evaluation" if design.age == "evaluation" else "training"
    is_right = {
        "line": place_of(birth) in birth_lines(program),
        "cause": report["cause"] == design.mechanism.cause,
        "phase": phase in (None, report["phase"]),
        "iteration": iteration_of(design) in (None, report["iteration"]),
        "stage": report["stage"] == stage or design.can_show_in_validation,
        "screen": screens.rows_of(screen) <= screens.MOST_ROWS,
        **_samples(design, report, screen),
        **_upstream(program, report, screen),
    }
    if is_own_expression and design.site in _MODULES:
        is_right["module"] = (birth["module"] or "").endswith(_MODULES[design.site])
    if is_own_expression and design.site == "library":
        is_right["library"] = (birth["library"] or {}).get("function", "").startswith("adjust")
    return [field for field, verdict in is_right.items() if not verdict]


def _samples(design, report, screen):
    if design.source != "data":
        return {"samples": not report["samples"]}
    place = data_code.bad_item(design)[1]
    has_row = [sample["dataset_index"] for sample in report["samples"]] == [place]
    return {
        "samples": [sample["position"] for sample in report["samples"]] == [design.position_in_batch],
        "name": has_row if design.data == "tensors" else data_code.name_of(place) in screen,
    }


def _upstream(program, report, screen):
    """The trail has to end at the mistake, and at the setting or the file behind that."""
    design, lines = program.design, program.lines
    trail = {place_of(report["birth"]), *list(dict.fromkeys(map(place_of, report["trail"])))[:TRAIL_LIMIT]}
    if design.source == "checkpoint":
        return {"origin": not trail.isdisjoint(lines["load"]), "file": "released.pt" in screen}
    if not design.has_setting or design.mechanism.cause in ("kernel", "uninitialized"):
        return {}
    is_named = design.key.replace("_", "-") in screen.lower().replace("_", "-")
    is_listed = any(stop["role"] == "setting" and "--" in stop["expression"] for stop in report["trail"])
    return {
        "origin": not trail.isdisjoint(lines["optimizer" if design.mechanism.is_of_updates else "mistake"]),
        "setting": is_named and (is_listed if design.source == "flag" else not trail.isdisjoint(lines["setting"])),
    }
