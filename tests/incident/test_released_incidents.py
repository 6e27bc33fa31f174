"""What a release has stored opens whole. Each folder of `tests/incidents` is a real incident, named for its commit."""

import json
import shutil
from pathlib import Path

import pytest

from whynan.cli.main import main
from whynan.commands.fix.choose import SEEN_BY_A_RERUN
from whynan.describe.remarks import BLIND_SPOTS
from whynan.incident import migration

INCIDENTS = Path(__file__).parents[1] / "incidents"


def is_within(old, new):
    """Later versions may add fields, and nothing else."""
    if isinstance(old, dict):
        return all(key in new and is_within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new


@pytest.fixture(params=["aa56939", "96283af"])
def incident(request, tmp_path):
    return shutil.copytree(INCIDENTS / request.param, tmp_path / "incident")


def test_every_stored_field_is_still_there_or_migrated(incident, capsys):
    assert main(["show", "--json", str(incident)]) == 0
    opened, stored = json.loads(capsys.readouterr().out), json.loads((incident / "report.json").read_text())
    dropped = [(fix.pop("code"), fix.pop("edit")) for fix in stored["fixes"]]
    assert is_within(stored, opened)
    assert any(code for code, _ in dropped) and any(edit for _, edit in dropped)
    for fix, (code, edit) in zip(opened["fixes"], dropped, strict=True):
        assert fix["diff"] or fix["example"] == code
        if edit is not None:
            place = fix["place"]
            assert (place["file"], place["line"], place["expression"]) == (edit["file"], edit["line"], edit["old"])
            assert edit["new"] in (fix["diff"] or fix["example"])


def test_it_is_shown_replayed_and_exported(incident, tmp_path, capsys):
    assert main(["show", "--full", str(incident)]) == 0
    assert "`torch.linalg.vector_norm(y, 2, 1)` at train.py:12" in capsys.readouterr().out
    assert main(["replay", str(incident)]) == 0
    assert main(["export", str(incident), "-o", str(tmp_path / "sent")]) == 0


def test_a_report_without_kinds_still_tells_what_a_rerun_would_see():
    sentences = [sentence for sentence in BLIND_SPOTS.values() if "`whynan rerun`" in sentence]
    stored = json.dumps({"format": 1, "unseen": sentences}).encode()
    assert set(migration.decode_report(stored, "report.json").unseen_kinds) == SEEN_BY_A_RERUN
    assert sorted(sentences) == sorted(BLIND_SPOTS[kind] for kind in SEEN_BY_A_RERUN)
