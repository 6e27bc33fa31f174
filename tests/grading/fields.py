"""Compare a report, and the screen that came with it, with a case's truth."""

import re
from pathlib import Path

import screens

TRAIL_LIMIT = 8


def mistakes_in(case, report, output):
    """By the key of the truth that each one contradicts."""
    truth, birth = case.truth, report["birth"]
    found = {
        **{key: report.get(key) for key in ("cause", "phase", "step", "iteration", "stage", "rank")},
        "blame": _place(birth),
        "module": _without_wrappers(birth["module"]),
        "samples": sorted(sample["position"] for sample in report["samples"]),
        "items": {sample["dataset_index"] for sample in report["samples"]},
    }
    accepted = {key: [truth[key]] for key in ("step", "iteration", "stage", "rank") if key in truth}
    accepted |= {
        "cause": truth["cause"],
        "phase": truth["phase"],
        "blame": [_named(*case.locate(t)) for t in truth["blame"]],
    }
    for key, as_found in (("module", _without_wrappers), ("samples", sorted), ("items", set)):
        if key in truth:
            accepted[key] = [as_found(truth[key])]
    wrong = {key: f"{found[key]}, not {right[0]}" for key, right in accepted.items() if found[key] not in right}

    library = birth["library"] or {}
    if not all(library.get(part, "").endswith(ending) for part, ending in truth.get("library", {}).items()):
        wrong["library"] = f"{library.get('function')} in {library.get('file')}"
    trail = [found["blame"], *list(dict.fromkeys(map(_place, report["trail"])))[:TRAIL_LIMIT]]
    if "origin" in truth and not any(_named(*case.locate(text)) in trail for text in truth["origin"]):
        wrong["origin"] = f"{_named(*case.locate(truth['origin'][0]))} is not on the trail"
    screen = " ".join(output.partition("whynan:")[2].split())
    if lacking := [text for text in truth.get("mentions", []) if text not in screen]:
        wrong["mentions"] = f"the screen lacks {lacking}"
    if false := [said[0] for pattern in truth.get("never", []) if (said := re.search(pattern, screen))]:
        wrong["never"] = f"the screen says {false}"
    if (rows := screens.rows_of(screens.screen_in(output))) > screens.MOST_ROWS:
        wrong["length"] = f"the screen takes {rows} rows"
    return wrong


def _place(entry):
    return _named(Path(entry["file"] or "").name, entry["line"])


def _named(file, line):
    return f"{file}:{line}"


def _without_wrappers(module):
    return re.sub(r"^((module|_orig_mod)\.)+", "", module or "")
