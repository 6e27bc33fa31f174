"""Every case is graded. `--cases FOLDER` grades others than those of `tests/cases`."""

import os
from pathlib import Path

import pytest
from harness import ENVIRONMENT

from grading import cases
from grading.grader import Grader

pytestmark = pytest.mark.slow
FOLDER = Path(__file__).parents[1] / "cases"


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        found = cases.load(*metafunc.config.getoption("cases") or [FOLDER])
        metafunc.parametrize("case", found, ids=lambda case: case.name)


def test_a_case_has_the_right_report_a_quiet_twin_and_a_sound_patch(case, tmp_path):
    """A mistake that the truth lists as open is an expected failure, and a strict one: mending it fails the test."""
    assert not case.missing(), "a case that cannot be graded is a failure"
    mistakes = Grader(case, tmp_path, os.environ | ENVIRONMENT).mistakes()
    expected = case.truth.get("open", {})
    assert mistakes.keys() == expected.keys(), mistakes
    if expected:
        pytest.xfail("; ".join(f"{name}: {mistakes[name]} (issue {issue})" for name, issue in expected.items()))


@pytest.mark.parametrize(
    "moved", cases.load(FOLDER / "core", FOLDER / "healthy", is_on_device=True), ids=lambda case: case.name
)
def test_the_report_is_right_on_the_plain_form_of_cuda_too(moved, tmp_path, stand_in_variables):
    variables = os.environ | ENVIRONMENT | stand_in_variables | {"STANDIN_HOST_RNG": "1", "STANDIN_DEVICES": "1"}
    assert not Grader(moved, tmp_path, variables).mistakes_in_report()
