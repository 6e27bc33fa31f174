"""A patch that whynan writes heals the user's own job, and leaves what was healthy as it was.

Where no sound patch is at hand, writing none is right too. `./name` runs the file as it is, with no fresh copy.
"""

import re
import shlex

import pytest

CHECK_AND_APPLY = ("fix", "--check", "--apply")


def is_patched(shell, *command):
    status = shell.whynan(*(command or CHECK_AND_APPLY)).status
    assert status in (0, 1)
    return status == 0


@pytest.mark.xfail(reason="issue 23", raises=AssertionError)
@pytest.mark.parametrize("command", [CHECK_AND_APPLY, ("fix", "--apply")], ids=["checked", "at-once"])
def test_a_guard_does_not_change_the_loss_of_healthy_batches(shell, command):
    first_loss = float(shell.whynan("small_units.py").results[0])
    if is_patched(shell, *command):
        assert float(shell.python("./small_units.py").results[0]) == pytest.approx(first_loss, rel=0.05)


@pytest.mark.xfail(reason="issue 23", raises=AssertionError)
def test_missing_targets_do_not_become_zeros_to_learn_from(shell):
    assert shell.whynan("missing_labels.py").status == 3
    if is_patched(shell):
        assert float(shell.python("./missing_labels.py").results[0]) == pytest.approx(5, abs=0.25)


@pytest.mark.xfail(reason="issue 23", raises=AssertionError)
def test_leaving_out_an_item_leaves_out_the_same_item_in_the_next_run(shell):
    assert shell.whynan("shuffled_names.py").status == 3
    if is_patched(shell):
        assert shell.python("./shuffled_names.py").results == ["finite 199"]


@pytest.mark.xfail(reason="issue 23", raises=AssertionError)
def test_a_checked_patch_does_not_make_the_job_crash_before_it_saves(shell):
    assert shell.whynan("uses_its_dataset.py").status == 3
    if is_patched(shell):
        assert shell.python("./uses_its_dataset.py").results == ["saved"]


def test_a_check_passes_only_on_the_job_that_failed(shell):
    assert shell.whynan("set_by_variable.py", HARD="1").status == 3
    if is_patched(shell):
        assert shell.python("./set_by_variable.py", HARD="1").results == ["finite"]


@pytest.mark.xfail(reason="issue 23", raises=AssertionError)
def test_a_good_patch_passes_although_the_loss_was_far_higher_at_the_start(shell):
    assert shell.whynan("converged.py", 1200).status == 3
    assert shell.whynan("fix", "--check").status == 0


def test_the_command_that_a_report_gives_does_not_patch_another_jobs_script(shell):
    report = shell.whynan("keeps_checkpoints.py").stderr
    other = shell.whynan("root_of_zero.py")
    shell.whynan(*shlex.split(re.findall(r"whynan (fix [^\n]*--apply[^\n]*)", report)[-1].rpartition("whynan ")[2]))
    assert (shell.folder / "root_of_zero.py").read_text() == other.source


@pytest.mark.xfail(reason="issue 23", raises=AssertionError)
def test_a_patch_for_the_training_data_takes_nothing_from_validation(shell):
    assert shell.whynan("one_line_for_loaders.py").status == 3
    if is_patched(shell):
        assert "validation items: 16" in shell.python("./one_line_for_loaders.py").stdout


@pytest.mark.xfail(reason="issue 23", raises=AssertionError)
@pytest.mark.parametrize("script", ["deleted_variable.py", "chosen_optimizer.py"])
def test_a_patch_that_is_said_to_work_runs(shell, script):
    assert shell.whynan(script).status == 3
    if is_patched(shell, "fix", "--apply"):
        after = shell.whynan(f"./{script}")
        assert (after.status, after.reports) == (0, [])


@pytest.mark.xfail(reason="issue 23", raises=AssertionError)
def test_clipping_is_not_put_before_backward(shell):
    run = shell.whynan("one_line_update.py")
    (update,) = (n for n, text in enumerate(run.source.splitlines(), 1) if "backward" in text)
    edits = [edit for fix in run.report["fixes"] for edit in fix["edits"] if "clip_grad" in edit["new"]]
    assert [edit for edit in edits if not edit["old"] and (edit["line"], edit["column"]) <= (update, 4)] == []
