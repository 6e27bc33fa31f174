"""A fixed set of seeds, with each mechanism once. `make sweep` draws fresh ones."""

from collections import Counter

import pytest

from generated import claims, sweep
from generated.design import AXES, draw
from generated.mechanisms import MECHANISMS
from generated.program import Program

ONCE_MISSED = {
    789837303: "a frozen weight that every sample meets",
    789837412: "`empty` in a cache that the first step fills",
    153475328: "a loss that is high only on the steps that a scaler skips",
    153475437: "a batch that is changed between an update by hand and the model",
    387731057: "the rows of a table, where the model's first input is computed",
    777575075: "a divergence that shows first in validation, under two optimizers",
    649112703: "an averaged buffer that every sample meets, though only some then give NaN",
    11752514: "a ragged training batch just after a validation",
}
SEEDS = (*range(1000, 1000 + len(MECHANISMS)), *ONCE_MISSED)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS, ids=lambda seed: f"{seed} {draw(seed).mechanism.name}")
def test_the_report_is_right_however_the_program_is_written(seed, tmp_path):
    result = sweep.grade(seed, tmp_path)
    # A generator's dict, which names the samples, is gone by the time of the update.
    lost = ["name"] if result.design.data == "generator" and result.design.source == "data" else []
    assert (result.wrong_fields, result.false_sentences, result.twin) == (lost, [], ""), result.screen


def test_a_fresh_sweep_has_each_value_of_each_axis():
    first = sweep.fresh_seed(300)
    drawn = Counter(pair for seed in range(first, first + 300) for pair in draw(seed).by_axis.items())
    assert [(axis, value) for axis, values in AXES.items() for value in values if drawn[axis, value] < 10] == []


def test_a_false_sentence_is_caught(tmp_path):
    design = next(design for design in map(draw, range(99)) if design.has_setting and design.age == "early")
    report = {
        "detail": "",
        "symptom": {"text": ""},
        "notes": [],
        "changes": [],
        "unseen": [],
        "onset": None,
        "trail": [],
    }
    screen = "It was just after a resume. Sample 0 of the batch. Next: this setting reaches train.py:3"
    assert claims.false_sentences(Program(design, tmp_path), report, screen) == [
        "Sample 0 of the batch",
        "after a resume",
    ]
