import os
import signal

import pytest
import torch

# The cases are scripts to run, not tests to collect.
collect_ignore = ["cases"]

torch.set_num_threads(1)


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
