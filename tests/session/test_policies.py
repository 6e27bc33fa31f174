"""What happens at a fault: stop, skip, continue, pdb; and where the settings come from."""

import runpy

import pytest
import torch
from harness import diagnose, reports_in, run_whynan, write_script
from torch import nn

import whynan
from whynan import config
from whynan.errors import UsageError


def train(bad_steps, skip_them=False, steps=8, scaled=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    scaler = torch.amp.GradScaler("cpu", enabled=scaled, backoff_factor=0.5)
    train.last = model, optimizer
    for step, x in enumerate(torch.rand(steps, 6, 4) + 1):
        if step in bad_steps:
            if skip_them:
                continue
            x[2] = 0
        optimizer.zero_grad()
        scaler.scale(model(x.log()).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
    return model.state_dict()


@pytest.mark.parametrize("scaled", [False, True])
def test_skip_is_the_run_without_those_steps_and_counts_repeats(scaled, tmp_path):
    with whynan.watch(on_fault="skip", out=tmp_path, fix_seconds=0):
        skipped = train({2, 5, 6}, scaled=scaled)
    torch.testing.assert_close(skipped, train({2, 5, 6}, skip_them=True, scaled=scaled), rtol=0, atol=0)
    (report,) = reports_in(tmp_path)
    assert (report["step"], report["occurrences"]) == (2, 3)


def test_skip_gives_up_after_a_run_of_skips(capsys):
    diagnose(lambda: train(set(range(2, 8))), on_fault="skip", max_skips=3)
    assert "giving up after 3 skips in a row" in capsys.readouterr().err


def test_skip_drops_a_hand_written_update():
    weight = torch.ones(2, requires_grad=True)
    with whynan.watch(on_fault="skip", incident=False, fix_seconds=0):
        for divisor in (1.0, 0.0, 1.0):
            (weight / divisor).sum().backward()
            with torch.no_grad():
                weight -= 0.25 * weight.grad
            weight.grad = None
    assert weight.tolist() == [0.5, 0.5]


def test_continue_reports_once_and_changes_nothing(tmp_path, capsys):
    with whynan.watch(on_fault="continue", out=tmp_path, fix_seconds=0):
        watched = train({2})
    torch.testing.assert_close(watched, train({2}), rtol=0, atol=0, equal_nan=True)
    assert [report["step"] for report in reports_in(tmp_path)] == [2]
    assert capsys.readouterr().err.count("went Inf") == 1


def test_stop_can_save_a_state_that_load_state_dict_takes(tmp_path):
    diagnose(lambda: train({3}), incident=True, out=tmp_path)
    (path,) = tmp_path.glob("incident-*/state.pt")
    state = torch.load(path, weights_only=True)
    expected = train(set(range(3, 8)), skip_them=True)
    torch.testing.assert_close(state["model"], expected, rtol=0, atol=0)
    model, optimizer = train.last
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    assert {int(entry["step"]) for entry in optimizer.state.values()} == {3}


def test_the_scripts_own_handlers_cannot_swallow_the_fault():
    swallowed = []

    def block():
        try:
            train({1})
        except Exception as error:
            swallowed.append(error)

    assert diagnose(block).step == 1
    assert not swallowed


DEBUGGED = """
    import torch
    class Net(torch.nn.Linear):
        def forward(self, x):
            total, secret = x.sum(1, keepdim=True), 41
            return super().forward(x) / total
    model = Net(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    x = torch.tensor([[1.0, 2.0], [1.0, -1.0]])
    {loss}.sum().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("loss", "commands", "shown"),
    [
        ("model(x)", "p secret + 1\np total.flatten().tolist()\nq\n", ["train.py(5)forward()", "42", "[3.0, 0.0]"]),
        ("(model(x + 1) * x.log())", "p operands[0].tolist()\nq\n", ["train.py(9)<module>()", "[1.0, -1.0]"]),
    ],
)
def test_pdb_opens_in_the_users_frame_at_the_birth(loss, commands, shown, tmp_path):
    write_script(tmp_path, DEBUGGED.format(loss=loss))
    done = run_whynan("--on-fault", "pdb", "--fix-seconds", "0", "train.py", cwd=tmp_path, stdin=commands)
    assert done.returncode == 3, done.stderr
    assert [text for text in shown if text not in done.stdout] == [], done.stdout


def test_a_block_inside_a_block_has_its_own_settings(tmp_path):
    def outer():
        with whynan.watch(on_fault="skip", incident=False, fix_seconds=0):
            assert all(value.isfinite().all() for value in train({1}).values())
        runpy.run_path(str(write_script(tmp_path, DEBUGGED.format(loss="model(x)"))))

    assert diagnose(outer).birth.expression == "super().forward(x) / total"


def test_flags_beat_variables_which_beat_the_project_file(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text(
        '[tool.whynan]\non-fault = "skip"\nmax-skips = 5\nfix_seconds = 7\nout = "found"\n'
    )
    (tmp_path / "deep").mkdir()
    monkeypatch.chdir(tmp_path / "deep")
    monkeypatch.setenv("WHYNAN_MAX_SKIPS", "6")
    monkeypatch.setenv("WHYNAN_FIX_SECONDS", "8")
    assert config.load(fix_seconds="9") == config.Settings(tmp_path / "found", "skip", False, 9.0, 6, True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_project_file_saved_on_windows_is_read(encoding, tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_bytes('[tool.whynan]\r\non-fault = "Skip"\r\n'.encode(encoding))
    monkeypatch.chdir(tmp_path)
    assert config.load().on_fault == "skip"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('on-fault = "ignore"', "must be one of stop, skip, continue, raise, pdb, not 'ignore'"),
        ("max-skips = 0", "1 or more"),
        ("colour = true", "unknown key 'colour'"),
        ("out = 3", "must be a folder"),
        ("light = ", "not valid TOML"),
    ],
)
def test_a_wrong_setting_is_named(text, message, tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text(f"[tool.whynan]\n{text}\n")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=message):
        config.load()
