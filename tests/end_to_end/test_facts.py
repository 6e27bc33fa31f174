"""What each case's report states is so in a plain run of the script."""

import re
from collections import Counter
from pathlib import Path

import pytest
import torch
from harness import diagnose_script
from plain_run import run_plainly
from torch.utils.data import Subset

CASES = [
    case for case in sorted((Path(__file__).parents[1] / "cases" / "plain").iterdir()) if "healthy" not in case.name
]
COUNTED = re.compile(r"`([^`]+)` is (0|negative|below 0) in ([\d,]+) of ([\d,]+) places")
EMPTY = re.compile(r"`([^`]+)` has no elements")
QUOTED = re.compile(r"(?:is|reaches|turns negative:) (-?[\d,.]+(?:e[+-]\d+)?)(?: \(\S+ times its input\))?")
IN_FILE = re.compile(r"It was so in `([^`]+)`, under the key `([^`]+)`")


def number(text):
    return float(text.replace(",", ""))


def one_line(text):
    return " ".join(text.split())


def quoted_stops(report):
    stops = ((stop, QUOTED.fullmatch(stop.seen)) for stop in report.trail if stop.library is None)
    return [((stop.line, one_line(stop.expression)), number(found[1])) for stop, found in stops if found]


def check_operand(report, run):
    if (found := COUNTED.match(report.detail)) and report.birth.library is None:
        values = run.values[report.birth.line, found[1]]
        counts = [(int((value == 0 if found[2] == "0" else value < 0).sum()), value.numel()) for value in values]
        assert (number(found[3]), number(found[4])) in counts
        yield "operand"
    if (found := EMPTY.match(report.detail)) and report.birth.library is None:
        assert any(value.numel() == 0 for value in run.values[report.birth.line, found[1]])
        yield "operand"


def check_trail(report, run):
    for key, quoted in quoted_stops(report):
        if run.values[key]:
            assert any(((value.double() - quoted).abs() <= 1e-3 * abs(quoted)).any() for value in run.values[key]), key
            yield "trail"


def whole_index(dataset, index):
    return whole_index(dataset.dataset, dataset.indices[index]) if isinstance(dataset, Subset) else index


def has_field(batch, field):
    tensor = eval(field.name, {"batch": batch})
    finite = tensor[tensor.isfinite()].double()
    span = (finite.min().item(), finite.max().item()) if finite.numel() else None
    return (tuple(tensor.shape), span) == (field.shape, field.finite_range)


def check_items(report, run):
    """The batch that the report describes was delivered, and had the named items at the named positions."""
    batch, named = report.batch, [sample for sample in report.samples if sample.dataset_index is not None]
    if batch and batch.loader and named and run.fetches and report.cause != "ragged-batch":
        matching = [fetch for fetch in run.fetches if all(has_field(fetch[2], field) for field in batch.fields)]
        items = [[whole_index(dataset, indices[s.position]) for s in named] for dataset, indices, _ in matching]
        assert [sample.dataset_index for sample in named] in items
        yield "item"


def check_file(report, run):
    if found := IN_FILE.search(report.detail):
        stored = torch.load(found[1])
        assert not (eval("stored" + found[2]) if found[2].startswith("[") else stored[found[2]]).isfinite().all()
        yield "file"


def check_weights(report, run):
    if report.weights in ("intact", "diverged") and len(run.finite_weights) > report.symptom.step:
        assert run.finite_weights[report.symptom.step]
        yield "weights"


def checked_claims(case):
    report = diagnose_script(case / "train.py")
    operands = [(report.birth.line, text) for text in re.findall(r"`([^`]+)`", report.detail)]
    run = run_plainly(case / "train.py", {*operands, *dict(quoted_stops(report))}, report.symptom.step)
    checks = (check_operand, check_trail, check_items, check_file, check_weights)
    return [kind for check in checks for kind in check(report, run)]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_reports_agree_with_plain_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checked, wrong = Counter(), {}
    for case in CASES:
        try:
            checked.update(checked_claims(case))
        except AssertionError as error:
            wrong[case.name] = str(error)[:300]
        finally:
            torch.use_deterministic_algorithms(False)
            torch.set_grad_enabled(True)
    assert not wrong, "\n".join(map(str, wrong.items()))
    # A change of wording must not switch a check off unnoticed.
    assert min(checked[kind] for kind in ("operand", "trail", "item", "weights")) >= 5, checked
    assert checked["file"], checked
