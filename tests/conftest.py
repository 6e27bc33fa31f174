import gc
import os
import signal
import sys
import tempfile
from pathlib import Path

import fast_start
import pytest
import torch
from cuda_stand_in import build

# These hold scripts to run, and a device to run on, but no tests.
collect_ignore = ["cases", "real", "stacks", "promises/scripts", "cuda_stand_in"]
DEVICE_FIXTURES = {"stand_in_variables", "cuda_variables"}

torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--cases", action="append", metavar="FOLDER", help="grade the cases in this folder")


def pytest_configure(config):
    if sys.platform == "linux" and not hasattr(config, "workerinput"):
        fast_start.share_servers()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if not DEVICE_FIXTURES.isdisjoint(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True, scope="session")
def _own_errors_file():
    """Where whynan notes the errors that it swallows, in any process. Shared memory is writable in a rehearsal too."""
    folder = "/dev/shm" if os.path.isdir("/dev/shm") else None
    with tempfile.TemporaryDirectory(dir=folder) as scratch, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("WHYNAN_")]:
            patch.delenv(name)
        patch.setenv("WHYNAN_DEBUG", str(path := Path(scratch, "own-errors")))
        yield path


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """whynan fails open, so a test that asserts only that something is absent would pass on a crash."""
    path = item.funcargs["_own_errors_file"]
    try:
        result = yield
    finally:
        swallowed = path.read_text() if path.exists() else ""
        path.unlink(missing_ok=True)
    if swallowed and not item.get_closest_marker("swallows_errors"):
        pytest.fail(f"whynan swallowed an error of its own:\n{swallowed[-6000:]}", pytrace=False)
    return result


@pytest.fixture(autouse=True, scope="module")
def _small_heap():
    """A diagnosis walks the whole heap, which holds every framework that any test has imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _clean_surroundings(monkeypatch, tmp_path_factory):
    """No test writes to the developer's home."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state"))


@pytest.fixture(autouse=True)
def _no_notes_of_progress(monkeypatch):
    """Whether a diagnosis lasts long enough to print any depends on the machine."""
    monkeypatch.setattr("whynan.support.progress.FIRST_WORD_SECONDS", 3600)


@pytest.fixture(autouse=True, scope="session")
def _interruptible():
    """A shell starts a background job with Ctrl-C ignored, and every child would inherit that."""
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def aged(monkeypatch):
    """As late in a long run: every stretch that makes calls goes untaped, whatever the speed of the machine."""
    for name in ("ALLOWANCE_SECONDS", "ALLOWANCE_CALLS", "_COSTLY_SHARE"):
        monkeypatch.setattr(f"whynan.watcher.stretches.{name}", 0)


def _has_real_card():
    return torch.cuda.is_available() and "standin" not in sys.modules


@pytest.fixture(scope="session")
def stand_in_variables():
    """The environment variables under which a subprocess has the stand-in for CUDA."""
    folder = build.built()
    if folder is None:
        pytest.skip(f"no stand-in for CUDA: {build.obstacle()}")
    return build.variables_for(folder)


@pytest.fixture(scope="session")
def cuda_variables(request):
    """The environment variables under which a subprocess has a `cuda` device: a real card, or else the stand-in."""
    return {fast_start.NEVER_FORK: "1"} if _has_real_card() else request.getfixturevalue("stand_in_variables")
