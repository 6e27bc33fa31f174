import gc
import os
import signal
import sys

import pytest
import torch
from cuda_stand_in import build

# The cases are scripts to run and the stand-in is a device to run on. Neither holds tests to collect.
collect_ignore = ["cases", "cuda_stand_in"]

torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="module")
def _small_heap():
    """A diagnosis walks the whole heap, which holds every framework that any test has imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _clean_surroundings(monkeypatch, tmp_path_factory):
    """No setting of the developer's reaches a test, and no test writes to their home."""
    for name in [name for name in os.environ if name.startswith("WHYNAN_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state"))


@pytest.fixture(autouse=True, scope="session")
def _interruptible():
    """A shell starts a background job with Ctrl-C ignored, and every child would inherit that."""
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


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
    return {} if _has_real_card() else request.getfixturevalue("stand_in_variables")
