"""Write a program or its fixed twin to a folder, and run it."""

import os
import re
import sys
from collections import defaultdict

import fast_start
import screens
import torch
from harness import ENVIRONMENT

from generated import data_code, loop_code, model_code

_MARKS = re.compile(r"  # (@\w+ ?)+$")
_LOSSES = re.compile(r"(?:step \d+|validation) loss (\S+)")
_STEPS = re.compile(r"step (\d+) loss (\S+)")
# Longer than whynan tapes everything for.
_SLOW_START_SECONDS = 3.1


class Program:
    def __init__(self, design, folder, is_fixed=False):
        self.design, self.folder = design, folder
        mechanism = design.mechanism
        value = mechanism.bad if design.has_setting and not is_fixed else mechanism.healthy
        files, self._arguments = loop_code.files_and_arguments(design, value)
        # By mark, the file names and numbers of the lines that have it.
        self.lines = defaultdict(set)
        # By step, from its last run under plain Python.
        self.logged_losses = {}
        for name, text in (files | model_code.files_of(design, value) | data_code.files_of(design)).items():
            self._write(name, text)
        data_code.write_items(design, folder, is_fixed)
        if design.source == "checkpoint":
            levels = [mechanism.healthy] * 4 + [mechanism.healthy if is_fixed else mechanism.bad]
            torch.save({"levels": torch.tensor(levels)}, folder / "released.pt")
        if design.resumed_at:
            first_leg = self._run([], FIRST_LEG="1")
            assert first_leg.returncode == 0, first_leg.stdout + first_leg.stderr

    def _write(self, name, text):
        path, lines = self.folder / name, text.split("\n")
        for number, line in enumerate(lines, 1):
            for mark in re.findall(r"@(\w+)", found[0]) if (found := _MARKS.search(line)) else ():
                self.lines[mark].add((path.name, number))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(_MARKS.sub("", line) for line in lines))

    def run_plain(self):
        done = self._run([])
        self.logged_losses = {int(step): float(loss) for step, loss in _STEPS.findall(done.stdout)}
        return done

    def run_watched(self, *flags):
        flags += ("--spikes",) if self.design.mechanism.is_spike else ()
        delay = _SLOW_START_SECONDS if self.design.age == "long untaped" else 0
        return self._run(["-m", "whynan", *flags], SLOW_START=str(delay))

    def _run(self, launcher, **variables):
        command = [sys.executable, *launcher, "train.py", *self._arguments]
        variables |= {"PYTHONPATH": str(self.folder / "site-packages"), "COLUMNS": str(screens.COLUMNS)}
        return fast_start.run(command, self.folder, os.environ | ENVIRONMENT | variables)


def losses_in(run):
    return [float(loss) for loss in _LOSSES.findall(run.stdout)]


def has_failed(run):
    """As its user would see it: a crash, a loss that is not finite or has jumped, or a scaler that gave up."""
    losses = losses_in(run)
    is_lost = run.returncode != 0 or "has collapsed" in run.stdout
    return is_lost or not all(abs(loss) < 1e3 for loss in losses)
