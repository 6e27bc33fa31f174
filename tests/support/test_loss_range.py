"""Which finite runs count as healed."""

import pytest

from whynan.records import Reading
from whynan.support.loss_range import Usual, complaint, relapse


def readings(losses, norm=1.0):
    return [Reading(step=step, loss=loss, grad_norm=norm) for step, loss in enumerate(losses)]


def test_the_usual_range_leaves_out_the_blow_up():
    assert Usual.of([2.0, None, 1.0, 3.0, 900.0, 2.0, float("nan")]) == (2.0, 3.0)
    assert Usual.of([float("inf")]) is None


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ([2.0, 1.0, 30.0, *[0.001] * 10], ""),
        ([2.0, *[-5000.0] * 10], ""),
        ([2.0, 3e7, *[1.0] * 10], "the loss reaches 3e+07 at step 1, where about 2 is usual"),
        ([2.0, *[40.0] * 10], "the loss ends near 40, where about 2 is usual"),
    ],
)
def test_a_run_is_judged_by_its_peak_and_its_end(losses, expected):
    assert complaint(readings(losses), Usual(2.0, 2.0)) == expected


def test_a_run_that_learns_nothing_is_not_healed():
    assert "nothing is learnt" in complaint(readings([1.0] * 12, norm=0.0), None)


@pytest.mark.parametrize(
    ("levels", "is_relapse"), [((1, 0.05, 1.4), True), ((1, 0.5, 0.6), False), ((9, 1e-6, 1e-4), False)]
)
def test_a_loss_that_climbs_back_is_a_relapse_and_noise_near_zero_is_not(levels, is_relapse):
    readings = [Reading(step=0, loss=float(level)) for level in levels for _ in range(12)]
    assert bool(relapse(readings)) == is_relapse
