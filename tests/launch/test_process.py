"""A healthy program behaves under `whynan` as it does under `python`."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest
from harness import run_python, run_whynan, write_script

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and process groups")
NOTHING_WATCHED = "whynan: nothing was watched"

KNOWN_LIMIT = pytest.mark.xfail(
    strict=True, reason="outside modules, Python takes the watcher for the source of a warning"
)


def seen(result):
    lines = [line for line in result.stderr.splitlines() if not line.startswith(NOTHING_WATCHED)]
    return result.returncode, result.stdout, lines


def run_both(*arguments, **options):
    """Really started, since these tests are about how Python starts and ends. Few of them import torch."""
    options["is_real"] = True
    plain = run_python(*arguments, **options)
    assert seen(run_whynan(*arguments, **options)) == seen(plain)
    return plain


DESCRIBE = """
    import sys
    print(sys.argv, __name__, __spec__ and __spec__.name, __package__, sys.path, sorted(globals()))
    print(sys.modules["__main__"].__dict__ is globals(), sys.flags, sys._getframe().f_back is None)
    print(repr(sys.stdin.read()))
    print("to stderr", file=sys.stderr)
"""


@pytest.mark.parametrize("arguments", [(), ("--out", "x", "--help", "-m", "two words", "", "é"), ("--", "run", "--")])
@pytest.mark.parametrize("target", [("train.py",), ("-m", "train")], ids=["script", "module"])
def test_arguments_main_and_streams_are_as_under_python(target, arguments, tmp_path):
    write_script(tmp_path, DESCRIBE)
    plain = run_both(*target, *arguments, cwd=tmp_path, stdin="one\ntwo")
    assert "__main__" in plain.stdout and "one\\ntwo" in plain.stdout
    assert not (tmp_path / ".whynan").exists()


def test_a_folder_and_standard_input_run_as_scripts(tmp_path):
    (tmp_path / "tool").mkdir()
    write_script(tmp_path / "tool", DESCRIBE, "__main__.py")
    assert run_both("tool", "x", cwd=tmp_path).returncode == 0
    assert run_both("-", "x", cwd=tmp_path, stdin="import sys; print(sys.argv)").stdout == "['-', 'x']\n"


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("raise SystemExit(7)", 7),
        ("import sys; sys.exit('no data')", 1),
        ("import os; os._exit(42)", 42),
        ("try:\n    {}['key']\nexcept KeyError as error:\n    raise ValueError('bad') from error", 1),
        ("def broken(:", 1),
        ("import warnings; warnings.warn('old', DeprecationWarning)", 0),
        pytest.param("import os; os.kill(os.getpid(), 15)", -15, marks=posix_only),
        pytest.param("import os; os.kill(os.getpid(), 9)", -9, marks=posix_only),
        pytest.param("raise KeyboardInterrupt", -2, marks=posix_only),
    ],
)
def test_the_end_of_a_script_is_as_under_python(source, status, tmp_path):
    write_script(tmp_path, source)
    assert run_both("train.py", cwd=tmp_path).returncode == status


def test_a_users_own_sitecustomize_runs_once_and_is_the_one_imported(tmp_path):
    (tmp_path / "site").mkdir()
    write_script(
        tmp_path / "site", "import sys; sys.customised = getattr(sys, 'customised', 0) + 1", "sitecustomize.py"
    )
    write_script(tmp_path, "import sys; print(sys.customised, sys.modules['sitecustomize'].__file__, sys.path)")
    plain = run_both("train.py", cwd=tmp_path, variables={"PYTHONPATH": str(tmp_path / "site")})
    assert plain.stdout.startswith("1 ")


def test_a_broken_sitecustomize_is_reported_and_the_script_runs(tmp_path):
    (tmp_path / "site").mkdir()
    write_script(tmp_path / "site", "import not_installed", "sitecustomize.py")
    write_script(tmp_path, "print('ran')")
    result = run_whynan("train.py", cwd=tmp_path, variables={"PYTHONPATH": str(tmp_path / "site")}, is_real=True)
    assert (result.returncode, result.stdout) == (0, "ran\n")
    assert "No module named 'not_installed'" in result.stderr


def test_a_script_may_have_neighbours_named_like_standard_modules(tmp_path):
    """Under `python`, a `random.py` beside the script is the one that it imports."""
    (tmp_path / "project").mkdir()
    for name in ("random", "bisect", "json"):
        write_script(tmp_path / "project", f"print('my own {name}')", f"{name}.py")
    write_script(tmp_path / "project", "import random, bisect, json")
    assert run_both("project/train.py", cwd=tmp_path).stdout.count("my own") == 3


def test_a_command_that_never_imports_torch_is_said_to_be_unwatched(tmp_path):
    result = run_whynan("run", "--", sys.executable, "-c", "print('ran')", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "ran\n")
    (line,) = result.stderr.splitlines()
    assert line.startswith(NOTHING_WATCHED)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ((), "name a script"),
        (("-m",), "name a"),
        (("missing.py",), "missing.py"),
        (("--no-such-option", "train.py"), "--no-such-option"),
        (("--on-fault", "shrug", "train.py"), "shrug"),
        (("--fix-seconds", "soon", "train.py"), "soon"),
        (("--light", "--on-fault", "skip", "train.py"), "--light"),
        (("run",), "name a command"),
        (("run", "--", "./missing-program"), "missing-program"),
    ],
)
def test_wrong_usage_exits_2_and_runs_nothing(arguments, named, tmp_path):
    write_script(tmp_path, "print('ran')")
    result = run_whynan(*arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert named in result.stderr and "Traceback" not in result.stderr


@contextlib.contextmanager
def started(folder, source, before=()):
    write_script(folder, source)
    command = [*before, sys.executable, "-m", "whynan", "train.py"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=folder, text=True, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


# A second copy of a signal would be passed on before the SIGUSR2 that follows it. The alarm ends a hang.
COUNT_SIGNALS = """
    import signal, sys
    numbers = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR2}
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    signal.alarm(15)
    print("ready", flush=True)
    while True:
        number = signal.sigwait(numbers)
        print(signal.Signals(number).name, flush=True)
        if number == signal.SIGUSR2:
            break
    print(*signal.sigpending())
"""


@posix_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
@pytest.mark.parametrize("to_group", [True, False], ids=["group", "parent"])
def test_a_signal_reaches_the_script_once(name, to_group, tmp_path):
    with started(tmp_path, COUNT_SIGNALS) as process:
        assert process.stdout.readline() == "ready\n"
        (os.killpg if to_group else os.kill)(process.pid, getattr(signal, name))
        assert process.stdout.readline() == f"{name}\n"
        process.send_signal(signal.SIGUSR2)
        assert process.stdout.read().split() == ["SIGUSR2"]
        assert process.wait() == 0


@posix_only
def test_ctrl_c_gives_the_scripts_traceback_and_none_of_ours(tmp_path):
    source = "import time\ntry:\n    print(flush=True)\n    time.sleep(100)\nfinally:\n    print('saved')"
    with started(tmp_path, source) as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGINT)
        output, errors = process.communicate()
    assert (process.returncode, output) == (-signal.SIGINT, "saved\n")
    assert errors.count("Traceback") == errors.count("File ") == 1


@posix_only
def test_killing_whynan_outright_ends_the_script(tmp_path):
    with started(tmp_path, "import time; print(flush=True); time.sleep(30); print('survived')") as process:
        process.stdout.readline()
        process.kill()
        assert process.stdout.read() == ""


@posix_only
def test_ignored_signals_stay_ignored_as_under_nohup(tmp_path):
    source = "import signal; print([signal.getsignal(n) for n in (signal.SIGHUP, signal.SIGINT)])"
    with started(tmp_path, source, before=("sh", "-c", 'trap "" HUP INT; exec "$@"', "sh")) as process:
        assert process.communicate()[0].count("SIG_IGN") == 2


@posix_only
def test_an_inherited_descriptor_reaches_the_script(tmp_path):
    with started(tmp_path, "import os; os.write(7, b'seven')", ("sh", "-c", 'exec "$@" 7>&1', "sh")) as process:
        assert process.communicate()[0] == "seven"


TRAINING = """
    import atexit, pickle, random, sys, traceback, warnings
    import torch
    from torch import nn
    from torch.nn import functional

    def section(name):
        print(f"== {name}", file=sys.stderr)

    class Broken(nn.Module):
        def forward(self, x):
            return functional.layer_norm(x, [5])

    if __name__ == "__main__":
        atexit.register(print, "at exit")
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
        optimizer = torch.optim.Adam(model.parameters())
        data = torch.utils.data.TensorDataset(torch.randn(12, 4), torch.randn(12, 1))
        for x, y in torch.utils.data.DataLoader(data, batch_size=4, shuffle=True, num_workers=1):
            optimizer.zero_grad()
            loss = functional.mse_loss(model(x), y)
            loss.backward()
            optimizer.step()
            print(loss.item().hex())
        print([p.tolist() for p in model.parameters()], torch.rand(1).item(), input(), torch.__loader__.__class__)

        section("warnings")
        for _ in range(2):
            functional.mse_loss(torch.ones(3, 1), torch.ones(3))
            torch.tensor(torch.ones(3))
        section("the same warning from another line")
        torch.tensor(torch.ones(3))
        section("a warning filtered by module")
        warnings.filterwarnings("ignore", module="__main__")
        functional.l1_loss(torch.ones(4, 1), torch.ones(4))
        section("a traceback that the script prints")
        for call in (lambda: Broken()(x), lambda: x @ x[0, :2]):
            try:
                call()
            except RuntimeError:
                traceback.print_exc()
        section("an uncaught error")
        try:
            functional.layer_norm(x, [5])
        finally:
            nn.Sequential(Broken())(x)
"""


@pytest.fixture(scope="module")
def training_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    write_script(folder, TRAINING)
    return [run("train.py", cwd=folder, stdin="typed\n") for run in (run_whynan, run_python)]


def test_a_training_script_prints_the_same_bits_and_hears_nothing_from_whynan(training_runs):
    watched, plain = training_runs
    assert (watched.returncode, watched.stdout) == (plain.returncode, plain.stdout)
    assert "typed" in plain.stdout and "whynan:" not in watched.stderr


@pytest.mark.parametrize(
    "section",
    [
        "warnings",
        pytest.param("the same warning from another line", marks=KNOWN_LIMIT),
        pytest.param("a warning filtered by module", marks=KNOWN_LIMIT),
        "a traceback that the script prints",
        "an uncaught error",
    ],
)
def test_a_training_script_has_the_same_standard_error(section, training_runs):
    watched, plain = (run.stderr.split(f"== {section}\n")[1].split("== ")[0] for run in training_runs)
    assert watched == plain


def test_a_healthy_run_does_not_load_the_diagnosis(tmp_path):
    write_script(tmp_path, "import sys, torch; print(*sys.modules)")
    loaded = set(run_whynan("train.py", cwd=tmp_path, is_real=True).stdout.split())
    assert "whynan.watcher" in loaded
    assert not loaded & {"whynan.replay", "whynan.trace", "whynan.kernels", "whynan.fixes", "rich", "jinja2"}
