"""In hostile surroundings a fault still ends in a report or one clear message, never a traceback of ours."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import ENVIRONMENT, reports_in, run_whynan, write_script

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals, limits or a shell")

# A hand-written update, since the first optimizer of a process takes seconds to import the compiler.
SCRIPT = """\
import os, signal, sys
import torch
{before}
model = torch.nn.Linear(256, 256)
try:
    for step in range(3):
        scale = torch.full((256,), 2.0 - step)
        loss = (model(torch.ones(4, 256)) * scale / scale).mean(){comment}
        loss.backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.1 * weight.grad
        model.zero_grad()
    print("trained on")
finally:
    {after}
"""


def script(before="", after="pass", comment=""):
    return SCRIPT.format(before=before, after=after, comment=comment)


def run_script(folder, source, *options, **named):
    write_script(folder, source)
    return run_whynan("--fix-seconds", "0", *options, "train.py", cwd=folder, **named)


def assert_verdict(errors):
    assert errors.count("whynan: step 2 ") == 1 and "scale / scale" in errors, errors
    assert "Traceback" not in errors and "stopped watching" not in errors, errors


def assert_stopped(result):
    assert (result.returncode, result.stdout) == (3, ""), result.stderr
    assert_verdict(result.stderr)


def assert_one_report(folder):
    assert [(report["step"], report["cause"]) for report in reports_in(folder)] == [(2, "zero-division")]


def on_audit(event, condition, action):
    """Source that runs `action` at the moment when the process itself does something."""
    return f"sys.addaudithook(lambda event, args: event == {event!r} and {condition} and {action})"


@posix_only
def test_a_kill_in_mid_write_leaves_a_verdict_and_an_incident_known_to_be_unfinished(tmp_path):
    kill = on_audit("os.rename", "str(args[1]).endswith('.safetensors')", "os.kill(os.getpid(), signal.SIGKILL)")
    assert_stopped(run_script(tmp_path, script(kill)))
    assert_one_report(tmp_path)
    assert not list(tmp_path.rglob("manifest.json"))
    shown, replayed = (run_whynan(command, cwd=tmp_path) for command in ("show", "replay"))
    assert shown.returncode == 0 and "scale / scale" in shown.stdout
    assert replayed.returncode == 2 and "is unfinished" in replayed.stderr.splitlines()[-1]


@posix_only
@pytest.mark.parametrize(("room", "reports"), [(0, 0), (60_000, 1)], ids=["no-room", "room-for-the-verdict"])
def test_a_full_disk_is_said_once_and_leaves_no_half_written_file(room, reports, tmp_path):
    result = run_script(tmp_path, script(f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({room},) * 2)"))
    assert_stopped(result)
    assert result.stderr.count("whynan: could not") == 1 and "too large" in result.stderr
    assert len(reports_in(tmp_path)) == reports
    assert [path.name for path in (tmp_path / ".whynan").rglob(".*") if path.name != ".gitignore"] == []


def test_an_out_folder_that_cannot_be_written_is_said_once(tmp_path):
    # Permissions do not stop root; a file in the way does.
    (tmp_path / "taken").touch()
    result = run_script(tmp_path, script(), "--out", "taken/out")
    assert_stopped(result)
    assert result.stderr.count("whynan: could not") == 1 and "whynan show" not in result.stderr


def test_two_jobs_that_share_a_folder_leave_a_complete_incident_each(tmp_path):
    meet = """
import time
open(f"ready-{os.getpid()}", "w").close()
while sum(name.startswith("ready-") for name in os.listdir()) < 2:
    time.sleep(0.01)
"""
    write_script(tmp_path, script(meet))
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(run_whynan, "--fix-seconds", "0", "train.py", cwd=tmp_path) for _ in range(2)]
    for job in jobs:
        assert_stopped(job.result())
    assert len(reports_in(tmp_path)) == len(list(tmp_path.rglob("manifest.json"))) == 2


@posix_only
def test_sigterm_during_the_diagnosis_waits_for_the_verdict_and_then_reaches_the_script(tmp_path):
    before = """
signal.signal(signal.SIGTERM, lambda *_: (print("terminated", flush=True), os._exit(0)))
calls = []
def terminate_in_the_replay(*_):
    calls.append(1)
    if len(calls) == 4:
        os.kill(os.getpid(), signal.SIGTERM)
torch.nn.modules.module.register_module_forward_hook(terminate_in_the_replay)
"""
    write_script(tmp_path, script(before))
    result = run_whynan("train.py", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (3, "terminated\n")
    assert_verdict(result.stderr)
    assert_one_report(tmp_path)
    assert list(tmp_path.rglob("manifest.json"))


def test_a_script_that_changes_directory_and_exits_abruptly_is_reported_where_it_started(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    assert_stopped(run_script(tmp_path, script("os.chdir('elsewhere')", after="os._exit(0)")))
    assert_one_report(tmp_path / ".whynan")
    assert not list((tmp_path / "elsewhere").iterdir())


@posix_only
def test_a_script_whose_directory_has_been_deleted_is_watched(tmp_path):
    assert_stopped(run_script(tmp_path, script("os.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone')")))
    assert_one_report(tmp_path / ".whynan")


def test_accents_spaces_crlf_and_latin_1_reach_an_ascii_terminal(tmp_path):
    folder = tmp_path / "mes données"
    folder.mkdir()
    source = "# coding: latin-1\n" + script(comment="  # déjà vu").replace("loss = (", "é = 'ü'; loss = (")
    (folder / "mon modèle.py").write_bytes(source.replace("\n", "\r\n").encode("latin-1"))
    variables = {"PYTHONIOENCODING": "ascii:strict", "TERM": "dumb", "NO_COLOR": "1"}
    result = run_whynan("--fix-seconds", "5", "--out", "à voir", "mon modèle.py", cwd=folder, variables=variables)
    assert_stopped(result)
    assert result.stderr.isascii() and "\x1b" not in result.stderr
    birth = reports_in(folder / "à voir")[0]["birth"]
    assert (birth["file"], birth["line"]) == ("mon modèle.py", 9)
    assert birth["source"].endswith("# déjà vu")
    assert birth["source"][birth["column"] : birth["end_column"]] == "model(torch.ones(4, 256)) * scale / scale"
    shown = run_whynan("show", "à voir", cwd=folder, variables=variables)
    assert shown.returncode == 0 and "scale / scale" in shown.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_file_name_that_is_not_utf_8_is_reported(tmp_path):
    name = os.fsdecode("modèle.py".encode("latin-1"))
    write_script(tmp_path, script(), name)
    assert_stopped(run_whynan("--fix-seconds", "0", name, cwd=tmp_path))
    assert_one_report(tmp_path)


@posix_only
def test_without_a_standard_error_the_incident_is_written_and_standard_output_left_alone(tmp_path):
    write_script(tmp_path, script())
    command = ["sh", "-c", 'exec "$@" 2>&-', "sh", sys.executable, "-m", "whynan", "--fix-seconds", "0", "train.py"]
    result = subprocess.run(command, cwd=tmp_path, env=os.environ | ENVIRONMENT, capture_output=True, timeout=240)
    assert (result.returncode, result.stdout) == (3, b"")
    assert_one_report(tmp_path)


def test_a_closed_standard_output_does_not_cost_the_verdict(tmp_path):
    assert_stopped(run_script(tmp_path, script("sys.stdout.close()")))
    assert_one_report(tmp_path)


def test_a_log_file_that_stands_in_for_the_streams_gets_the_verdict(tmp_path):
    before = """
class Log:
    def write(self, text):
        sys.__stderr__.write(text)
    def flush(self):
        pass
sys.stdout = sys.stderr = Log()
"""
    assert_stopped(run_script(tmp_path, script(before)))


@posix_only
@pytest.mark.parametrize(("source", "status"), [("", 0), ("os.kill(os.getpid(), 15)", -signal.SIGTERM)])
def test_without_a_standard_error_the_launcher_adds_nothing_to_the_output_or_the_status(source, status, tmp_path):
    write_script(tmp_path, f"import os\nprint('ran', flush=True)\n{source}")
    command = ["sh", "-c", 'exec "$@" 2>&-', "sh", sys.executable, "-m", "whynan", "train.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=240)
    assert (result.returncode, result.stdout) == (status, b"ran\n")
