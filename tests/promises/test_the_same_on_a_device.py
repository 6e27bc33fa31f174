"""The same promises hold on a GPU. These run on the stand-in for CUDA."""

import re

import pytest

NO_FIXES = "--fix-seconds=0"


def birth(report):
    return report["birth"]["line"], report["cause"]


def working(report):
    return [fix for fix in report["fixes"] if fix["outcome"] == "works" or fix["helped"]]


# Never lose a fault


def test_a_fault_stops_the_run_even_when_the_diagnosis_runs_out_of_memory(device):
    run = device.whynan(NO_FIXES, "device_full_card.py", 0.1, 128, 16384)
    assert (run.status, run.results) == (3, ["finite"])
    assert run.report["step"] == 3


def test_a_device_side_assert_that_shows_in_the_update_gets_an_incident(device):
    run = device.whynan(NO_FIXES, "device_assert.py", "after")
    assert run.status != 0
    assert run.report["step"] == 3


def test_light_notices_bad_running_statistics(device):
    run = device.whynan("--light", "device_running_statistics.py")
    assert run.status == 3
    assert run.report["symptom"]["kind"] == "buffer"


# Never harm a run


def test_a_diagnosis_does_not_trip_an_assert_on_the_device(device):
    run = device.whynan("device_random_mask.py")
    assert (run.status, run.results) == (3, ["finite"])
    assert birth(run.report) == (run.line(), "zero-division")


def test_a_checkpoint_written_just_after_a_bad_update_is_not_spoiled(device):
    run = device.whynan(NO_FIXES, "device_bad_update.py", 16, "save")
    assert (run.status, run.report["step"]) == (3, 5)
    assert run.results == ["finite"]


def test_a_bad_update_is_skipped_and_makes_one_incident(device):
    run = device.whynan(NO_FIXES, "--on-fault=skip", "device_bad_update.py", 16)
    assert [(report["step"], *birth(report)) for report in run.reports] == [(5, run.line(), "zero-division")]
    assert (run.status, run.results) == (0, ["finite"])


def test_a_float64_loss_above_the_limit_of_float32_is_healthy(device):
    plain = device.python("device_float64.py")
    assert plain.status == 0
    run = device.whynan("device_float64.py")
    assert (run.status, run.results, run.reports) == (0, plain.results, [])


def test_loading_float8_weights_takes_no_more_room_than_their_size(device):
    run = device.whynan("device_float8.py")
    assert (run.status, run.reports) == (0, [])
    assert int(run.results[0]) <= 64


# Say only what is true


def test_a_fault_in_backward_is_blamed_on_the_forward_line(device):
    run = device.whynan(NO_FIXES, "device_backward.py")
    assert birth(run.report) == (run.line(), "singular-gradient")


def test_the_birth_is_found_with_a_quarter_more_room_than_the_step_needs(device):
    run = device.whynan(NO_FIXES, "device_full_card.py", 0.25, 128, 16384)
    assert birth(run.report) == (run.line(), "singular-gradient")


def test_fixes_are_tried_on_a_card_that_is_full_of_weights(device):
    run = device.whynan("device_full_card.py", 0.1, 1024, 64)
    assert (run.status, run.results) == (3, ["finite"])
    assert working(run.report)


def test_rerun_finds_the_birth_behind_a_device_side_assert(device):
    run = device.whynan(NO_FIXES, "device_assert.py", "before")
    assert run.status != 0
    if birth(run.report) != (run.line(), "zero-division"):
        run = device.whynan("rerun")
    assert birth(run.report) == (run.line(), "zero-division")


def test_the_birth_is_found_in_a_large_batch_that_was_moved_to_the_device(device):
    run = device.whynan(NO_FIXES, "device_large_batch.py")
    assert birth(run.report) == (run.line(), "zero-division")


@pytest.mark.parametrize(("route", "seed"), [("parallel", 1), ("compiled", 0)], ids=["DataParallel", "compiled"])
def test_a_fault_that_depends_on_a_dropout_mask_is_found(device, route, seed):
    run = device.whynan(NO_FIXES, "device_dropout.py", route, seed)
    assert birth(run.report) == (run.line(), "zero-division")
    assert run.results == [f"{run.report['step']} {[sample['position'] for sample in run.report['samples']]}"]


def test_a_fault_that_depends_on_numbers_drawn_with_an_integer_device_is_found(device):
    run = device.whynan(NO_FIXES, "device_by_number.py")
    assert birth(run.report) == (run.line(), "zero-division")


def test_a_fault_after_an_lstm_with_dropout_is_found_or_the_lstm_is_named(device):
    run = device.whynan(NO_FIXES, "device_dropout.py", "lstm", 0)
    report = run.report
    prose = " ".join([report["summary"], report["detail"], *report["notes"], *report["unseen"]])
    is_named = re.search(r"lstm|cudnn|recurrent|\brnn", prose, re.IGNORECASE)
    assert birth(report) == (run.line(), "zero-division") or is_named


def test_overflow_in_masked_attention_is_called_overflow_at_an_odd_length(device):
    run = device.whynan(NO_FIXES, "device_masked_attention.py", 13)
    assert birth(run.report) == (run.line(), "overflow")


def test_the_kernel_is_not_blamed_when_atomic_adds_overflow_in_some_orders(device):
    run = device.whynan(NO_FIXES, "device_half_atomics.py", 0, STANDIN_JITTER="1")
    assert run.status == 3
    assert run.report["cause"] != "kernel"
    assert (run.report["kernel"] or {}).get("verdict") != "kernel"


def test_the_trail_follows_the_guilty_operand_through_atomic_adds(device):
    run = device.whynan(NO_FIXES, "device_trail_atomics.py", 0, STANDIN_JITTER="1")
    assert birth(run.report) == (run.line(), "domain")
    lines = [stop["line"] for stop in run.report["trail"]]
    assert run.line("GUILTY") in lines and run.line("INNOCENT") not in lines


def test_a_bad_update_is_explained_when_gradients_are_zeroed_in_place(device):
    run = device.whynan(NO_FIXES, "device_bad_update.py", 300_000, "keep-gradients")
    assert (run.report["step"], *birth(run.report)) == (5, run.line(), "zero-division")


def test_a_fault_in_fused_adam_gets_a_cause_and_a_fix(device):
    run = device.whynan("device_adam.py", "fused")
    assert run.report["cause"] == "zero-division"
    assert working(run.report)


def test_a_step_with_rms_norm_is_replayed_exactly(device):
    run = device.whynan(NO_FIXES, "device_rms_norm.py")
    assert (run.report["step"], run.report["replay"]) == (2, "exact")


def test_a_change_to_the_expression_is_tried_under_data_parallel(device):
    run = device.whynan("device_data_parallel.py")
    assert birth(run.report) == (run.line(), "zero-division")
    assert run.line() in [edit["line"] for fix in working(run.report) for edit in fix["edits"]]
