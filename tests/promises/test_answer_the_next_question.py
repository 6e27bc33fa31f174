"""The questions that people ask next: does it fail elsewhere, is it my versions, is it the kernel?"""

import importlib.metadata
import json

NO_FIXES = "--fix-seconds=0"


def test_a_step_with_batch_norm_from_a_device_replays_in_full_on_the_cpu(device):
    run = device.whynan(NO_FIXES, "device_batch_norm.py")
    replay = device.whynan("replay", "--device", "cpu", "--json", PYTHONPATH="")
    assert run.report["birth"]["line"] == run.line()
    result = json.loads(replay.stdout)
    assert (result["reproduced"], result["scope"]) == (True, "step")


def test_each_kernel_of_a_device_gives_the_recorded_numbers_on_the_cpu(device):
    device.whynan(NO_FIXES, "device_many_kernels.py")
    result = json.loads(device.whynan("replay", "--json", PYTHONPATH="").stdout)
    (run,) = result["runs"]
    assert (result["verdict"], result["scope"], run["devices"], run["first_disagreement"]) == (
        "maths",
        "step",
        ["cpu"],
        None,
    )
    for family in ("batch_norm", "rnn", "lstm_cell", "gru_cell", "flash_attention", "efficient_attention", "rms_norm"):
        assert any(f"{family}_backward" in name for name in run["portable_forms"])


def test_an_incident_has_the_version_of_each_package_that_the_run_imported(device):
    run = device.whynan(NO_FIXES, "device_batch_norm.py")
    environment = json.dumps(run.report["environment"])
    assert "pluggy" in environment and importlib.metadata.version("pluggy") in environment


def test_a_kernel_that_adds_zero_past_its_output_is_found(shell):
    assert shell.python("scatter_past_the_end.py").results == ["found"]
