"""The tutorial's commands, run as the page gives them, print what it quotes."""

import os
import shutil
import sys
from pathlib import Path

import fast_start
import pytest
import torch
from harness import ENVIRONMENT
from transcripts import commands_in, is_quoted

ROOT = Path(__file__).parents[2]
PROGRAMS = {"python": [sys.executable], "whynan": [sys.executable, "-m", "whynan"]}
STATUSES = {"whynan inspect": 1, "whynan train.py": 3}


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a rehearsal asks before it runs")
def test_the_tutorial_leads_from_a_nan_back_to_training(tmp_path):
    folder = tmp_path / "clone"
    shutil.copytree(ROOT / "examples", folder / "examples")
    # Unbuffered, so that the two streams come in the order in which a terminal shows them.
    environment = {**os.environ, **ENVIRONMENT, "COLUMNS": "120", "PYTHONUNBUFFERED": "1"}

    for (program, *arguments), quoted in commands_in(ROOT / "docs" / "tutorial.md"):
        if program == "cd":
            folder = (folder / arguments[0]).resolve()
            continue
        command = [*PROGRAMS.get(program, [program]), *arguments]
        done = fast_start.run(command, folder, environment, merges_streams=True)
        assert is_quoted(quoted, done.stdout), f"{program} {' '.join(arguments)} printed:\n{done.stdout}"
        assert done.returncode == STATUSES.get(f"{program} {arguments[0]}", 0), done.stdout

    saved = torch.load(folder / "runs" / "last.pt")
    assert saved["step"] == 300
    assert all(weight.isfinite().all() for weight in saved["model"].values())


@pytest.mark.parametrize(
    ("quoted", "is_right"),
    [
        (["step 50 loss 0.103", "see incident-1-2"], True),
        (["...", "see incident-1-2"], True),
        (["step 50 loss 0.103"], False),
        (["step 51 loss 0.103", "..."], False),
        (["step 50 loss 0.203", "..."], False),
        (["step 50 loss nan", "..."], False),
        (["...", "see incident-1-2", "...", "step 50 loss 0.103", "..."], False),
    ],
)
def test_a_quotation_may_differ_only_in_what_varies(quoted, is_right):
    output = "step 50  loss 0.104\nwhynan: replaying (5 s into the diagnosis)\nsee incident-3-4\n"
    assert is_quoted(quoted, output) == is_right
