"""whynan against the real behaviour of what it relies on."""

import importlib.util

import pytest

NO_FIXES = "--fix-seconds=0"


def birth(report):
    return report["birth"]["line"], report["cause"]


def needs(package):
    return pytest.mark.skipif(importlib.util.find_spec(package) is None, reason=f"needs {package}")


# Never harm a run


@pytest.mark.parametrize("shape", ["scaler", "subgroup"])
def test_a_healthy_fsdp1_run_is_left_alone(shell, shape):
    plain = shell.python("sharded.py", shape)
    assert (plain.status, plain.results) == (0, ["finite", "finite"])
    run = shell.whynan(NO_FIXES, "sharded.py", shape)
    assert (run.status, run.results, run.reports) == (0, plain.results, [])


def test_light_does_not_wait_for_the_device_while_a_graph_is_captured(device):
    run = device.whynan("--light", "device_graph_capture.py")
    assert (run.status, run.results) == (0, ["0"])


# Never lose a fault


def test_an_optimizer_that_steps_inside_backward_is_watched(shell):
    run = shell.whynan(NO_FIXES, "step_in_backward.py")
    assert run.status == 3
    assert birth(run.report) == (run.line(), "zero-division")


@pytest.mark.slow
@needs("deepspeed")
def test_deepspeed_in_float16_is_watched_without_zero(shell):
    run = shell.whynan(NO_FIXES, "deepspeed_half.py", 0)
    assert run.status == 3
    assert (run.report["step"], *birth(run.report)) == (3, run.line(), "zero-division")


# Cost


@pytest.mark.parametrize(("options", "loop"), [((), "scaler"), (("--light",), "plain")], ids=["scaler", "light"])
def test_a_loop_that_never_waits_for_the_device_is_not_made_to_wait_on_each_step(device, options, loop):
    assert device.python("device_waits.py", loop).results == ["0.0"]
    run = device.whynan(*options, "device_waits.py", loop)
    assert (run.status, run.reports) == (0, [])
    assert float(run.results[0]) <= 0.25


# Say only what is true


def test_a_native_backward_is_not_called_unwritten_memory(shell):
    run = shell.whynan(NO_FIXES, "native_backward.py")
    assert (run.status, run.report["step"], run.report["phase"]) == (3, 3, "backward")
    assert run.report["cause"] != "uninitialized"


def test_the_birth_is_found_in_a_pipeline(shell):
    run = shell.whynan(NO_FIXES, "sharded.py", "pipeline")
    assert (run.report["step"], run.report["rank"], *birth(run.report)) == (3, 0, run.line(), "zero-division")


@pytest.mark.parametrize(("route", "width"), [("pinned", 4096), ("static", 262144)])
def test_an_input_buffer_that_was_refilled_is_not_taken_for_a_fault_that_comes_and_goes(device, route, width):
    run = device.whynan(NO_FIXES, "device_reused_input.py", route, width)
    assert run.status == 3
    assert birth(run.report) == (run.line(), "zero-division") or run.report["replay"] != "vanished"


def test_a_step_is_replayed_with_the_attention_kernel_that_the_script_chose(device):
    run = device.whynan(NO_FIXES, "device_contexts.py", "kernel")
    assert run.report["replay"] == "exact"


def test_a_step_that_fits_only_with_its_activations_on_the_host_is_replayed_so(device):
    run = device.whynan(NO_FIXES, "device_contexts.py", "offload", STANDIN_MEMORY_MB="40")
    assert birth(run.report) == (run.line(), "zero-division")


def test_a_model_whose_score_mod_reads_a_tensor_is_replayed(device):
    run = device.whynan(NO_FIXES, "device_flex_attention.py")
    assert birth(run.report) == (run.line(), "zero-division")
