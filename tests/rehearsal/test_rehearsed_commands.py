"""Each command that starts the user's job leaves the whole tree as it was, and the job still works."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from harness import ENVIRONMENT, reports_in, run_python, run_whynan, write_script
from trees import fingerprint

from whynan.cli.main import main
from whynan.rehearsal import fence

pytestmark = pytest.mark.skipif(not fence.is_available(), reason="needs Landlock")
PROJECTS = Path(__file__).with_name("projects")
TORCHRUN = "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
COMMANDS = {
    "plain": ["plain.py"],
    "lightning": ["with_lightning.py"],
    "trainer": ["with_trainer.py"],
    "torchrun": [*TORCHRUN.split(), "--local-addr=127.0.0.1", "with_ranks.py"],
}
FAILING = """
    import os, subprocess, sys, time, torch
    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.01)
    {start}
    for step in range(6):
        count = torch.tensor(float(step != {bad_step}))
        optimizer.zero_grad()
        (weight.pow(2).sum() * count / count).backward()
        optimizer.step()
"""


def failing(folder, start="", bad_step="3"):
    return write_script(folder, FAILING.format(start=start, bad_step=bad_step))


def project_in(root):
    (root / "elsewhere").mkdir()
    return Path(shutil.copytree(PROJECTS, root / "project", ignore=shutil.ignore_patterns("__pycache__")))


def log_named_in(done, folder):
    return (folder / re.findall(r"the job's output is in (\S+)", done.stderr)[-1]).read_text()


@pytest.mark.parametrize("kind", [pytest.param(k, marks=[] if k == "plain" else pytest.mark.slow) for k in COMMANDS])
def test_no_command_changes_a_file_of_a_project_that_saves_and_rotates(kind, tmp_path):
    project, command = project_in(tmp_path), COMMANDS[kind]
    assert run_whynan("run", "--", sys.executable, *command, cwd=project).returncode == 3
    before = fingerprint(tmp_path)
    assert len(before) > len(os.listdir(PROJECTS)) + 4, "the job saved nothing"
    # As a script, torchrun's ranks are other processes, whose loaders are out of reach.
    scanned = ["shared_parts.py:Rows"] if kind == "torchrun" else command
    for words, status, sign in (
        (["fix", "--check"], 0, "yes: the job ran to its end"),
        (["rerun"], 3, "0 / 0"),
        (["headroom", "--steps=3", *command], 0, "in 3 steps"),
        (["scan", "--workers=0", *scanned], 0, "no findings in 64 items"),
    ):
        done = run_whynan(*words, cwd=project)
        assert (done.returncode, sign in done.stdout + done.stderr) == (status, True), done.stdout + done.stderr
        assert fingerprint(tmp_path) == before, words
    assert [report["cause"] for report in reports_in(project)] == ["zero-division"] * 2


def test_the_usual_native_writers_work_and_change_nothing(tmp_path):
    project = project_in(tmp_path)
    script = """
        import sys, torch, writers
        for name, writer in writers.WRITERS.items():
            for folder in (".", "../elsewhere"):
                assert writer(folder, int(sys.argv[1])) == int(sys.argv[1]), name
        torch.nn.Linear(1, 1)(torch.ones(1))
        print("all were read back")
    """
    write_script(project, script)
    assert run_python("train.py", 1, cwd=project).returncode == 0
    before = fingerprint(tmp_path)
    done = run_whynan("headroom", "train.py", 7, cwd=project)
    assert (done.returncode, done.stdout) == (0, "all were read back\n"), done.stderr
    assert fingerprint(tmp_path) == before and "all were read back" in log_named_in(done, project)


def test_a_shell_commands_write_fails_is_named_and_is_not_held_against_each_patch(tmp_path):
    failing(tmp_path, 'subprocess.run("rm -f best.pt; echo new > best.pt", shell=True, check=True)')
    assert run_whynan("train.py", cwd=tmp_path).returncode == 3
    (tmp_path / "best.pt").write_text("the only copy")
    before = fingerprint(tmp_path)
    done = run_whynan("fix", "--check", "--apply", cwd=tmp_path)
    assert done.returncode == 1 and fingerprint(tmp_path) == before
    assert re.search(r"seems to have been refused: .*best\.pt", done.stderr)
    assert "whynan: trying" not in done.stderr and "no patch can be judged" in done.stderr


@pytest.mark.slow
def test_a_log_that_a_wrapper_cannot_write_is_not_held_against_the_patch(tmp_path):
    failing(tmp_path)
    wrapper = f"set -o pipefail; {sys.executable} train.py | tee train.log"
    assert run_whynan("run", "--", "bash", "-c", wrapper, cwd=tmp_path).returncode == 3
    done = run_whynan("fix", "--check", cwd=tmp_path)
    assert done.returncode == 0 and "tee: train.log: Permission denied" in done.stderr, done.stderr


def test_headroom_passes_over_an_export_and_says_last_that_the_job_failed(tmp_path):
    script = """
        import torch
        layer, x = torch.nn.Linear(2, 2), torch.ones(1, 2)
        layer(x)
        torch.export.export(layer, (x,), strict=False)
        raise SystemExit(7)
    """
    done = run_whynan("headroom", write_script(tmp_path, script), cwd=tmp_path)
    assert done.returncode == 7 and "the job failed with status 7" in done.stderr.splitlines()[-1], done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_a_rehearsal_that_is_cut_off_leaves_nothing(tmp_path, number):
    for name in ("job", "temporary"):
        (tmp_path / name).mkdir()
    script = """
        import os, time
        os.remove("best.pt")
        try:
            open("new.pt", "w").close()
            print("begun", flush=True)
            time.sleep(60)
        finally:
            open("best.pt", "w").close()
    """
    write_script(tmp_path / "job", script)
    (tmp_path / "job/best.pt").write_text("the only copy")
    before, variables = (
        fingerprint(tmp_path / "job"),
        os.environ | ENVIRONMENT | {"TMPDIR": str(tmp_path / "temporary")},
    )
    command = [sys.executable, "-m", "whynan", "headroom", "train.py"]
    options = {"cwd": tmp_path / "job", "env": variables, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(command, **options) as running:
        assert running.stdout.readline() == b"begun\n"
        os.killpg(running.pid, number)
    deadline = time.monotonic() + 30
    while os.listdir(tmp_path / "temporary") and time.monotonic() < deadline:
        time.sleep(0.05)
    assert fingerprint(tmp_path / "job", without=()) == before and not os.listdir(tmp_path / "temporary")


def test_a_rehearsal_has_the_jobs_variables_and_only_the_present_secrets(tmp_path):
    start = 'print("SEEN", [os.environ.get(n) for n in ("HARD", "LATER", "HF_TOKEN", "STORE")], sys.argv[1:])'
    failing(tmp_path, start, bad_step='int(os.environ.get("HARD", -1))')
    secrets = {"HF_TOKEN": "first-secret", "STORE": "postgres://me:second-secret@db/runs"}
    run = run_whynan("train.py", "--api-key", "third-secret", cwd=tmp_path, variables={"HARD": "3", **secrets})
    assert run.returncode == 3
    stored = {path.name: path.read_bytes() for path in tmp_path.glob(".whynan/*/*")}
    assert not [name for name, data in stored.items() if re.search(b"first-secret|second-secret", data)]
    assert [name for name, data in stored.items() if b"third-secret" in data] == ["rerun.json"]

    (tmp_path / "below").mkdir()
    done = run_whynan("rerun", "../.whynan", cwd=tmp_path / "below", variables={"LATER": "1", "HF_TOKEN": "renewed"})
    assert done.returncode == 3 and done.stdout == "SEEN ['3', None, 'renewed', None] ['--api-key', 'third-secret']\n"
    assert "not set now: STORE" in done.stderr and "third-secret" not in done.stderr
    first, second = (json.loads(path.read_text()) for path in sorted(tmp_path.glob(".whynan/*/rerun.json")))
    assert first["environment"] == second["environment"]


def test_without_a_fence_a_job_runs_only_if_the_user_agrees(tmp_path, monkeypatch, capfd):
    write_script(tmp_path, 'open("best.pt", "w").close(); print("it ran")')
    (tmp_path / "best.pt").write_text("the only copy")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fence, "_version", lambda: -1)
    assert main(["headroom", "train.py"]) == 2 and "--unfenced" in capfd.readouterr().err
    for answer, status in (("\n", 2), ("y\n", 0)):
        ours, theirs = os.openpty()
        os.write(ours, answer.encode())
        with open(theirs) as terminal, open(ours):
            monkeypatch.setattr(sys, "stdin", terminal)
            assert main(["headroom", "train.py"]) == status
        assert ("it ran" in capfd.readouterr().out) == (status == 0)
    monkeypatch.setattr(sys, "stdin", None)
    assert main(["headroom", "--unfenced", "train.py"]) == 0 and "it ran" in capfd.readouterr().out
    assert (tmp_path / "best.pt").read_text() == "the only copy"


def test_a_job_can_import_what_it_wrote_and_share_temporary_files_with_other_programs(tmp_path):
    script = """
        import importlib, multiprocessing, os, subprocess, tempfile
        from pathlib import Path
        os.mkdir("generated")
        Path("generated/made.py").write_text("VALUE = 7")
        importlib.invalidate_caches()
        from generated.made import VALUE
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "in").write_text("copied")
            subprocess.run(["cp", "in", "out"], cwd=folder, check=True)
            copied = Path(folder, "out").read_text()
        with multiprocessing.Manager() as manager:
            print(VALUE, copied, manager.list([1])[0], Path(os.environ["TMPDIR"], "staged").read_text())
    """
    write_script(tmp_path, script)
    # Not under `tmp_path`, which is too long a path for a socket.
    with tempfile.TemporaryDirectory() as temporary:
        Path(temporary, "staged").write_text("data")
        done = run_whynan("headroom", "train.py", cwd=tmp_path, variables={"TMPDIR": temporary})
        assert done.stdout == "7 copied 1 data\n", done.stderr
        assert os.listdir(tmp_path) == ["train.py"] and os.listdir(temporary) == ["staged"]
