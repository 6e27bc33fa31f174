"""The questions that people ask next: does it fail elsewhere, is it my versions, is it the kernel?"""

import importlib.metadata
import json

import pytest

pytestmark = pytest.mark.xfail(reason="issue 27", raises=AssertionError)
NO_FIXES = "--fix-seconds=0"


def test_a_step_with_batch_norm_from_a_device_replays_in_full_on_the_cpu(device):
    run = device.whynan(NO_FIXES, "device_batch_norm.py")
    replay = device.whynan("replay", "--device", "cpu", "--json", PYTHONPATH="")
    assert run.report["birth"]["line"] == run.line()
    result = json.loads(replay.stdout)
    assert (result["reproduced"], result["scope"]) == (True, "step")


def test_an_incident_has_the_version_of_each_package_that_the_run_imported(device):
    run = device.whynan(NO_FIXES, "device_batch_norm.py")
    environment = json.dumps(run.report["environment"])
    assert "pluggy" in environment and importlib.metadata.version("pluggy") in environment


def test_a_kernel_that_adds_zero_past_its_output_is_found(shell):
    assert shell.python("scatter_past_the_end.py").results == ["found"]
