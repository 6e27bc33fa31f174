"""Found through PYTHONPATH by every Python that the watched command starts. Old versions must be able to parse it."""

import os
import sys

_OLDEST_PYTHON = (3, 11)


class _Gate:
    """In an environment other than whynan's own: at `import torch`, end the run if no report could be made there."""

    is_passed = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name != "torch" or self.is_passed:
            return
        self.is_passed, folder = True, os.environ.get("WHYNAN_RUN", "")
        obstacle = _obstacle() if os.path.isdir(folder) else ""
        if not obstacle:
            return
        # A helper that a watched run starts in some other environment must not end that run.
        if os.path.exists(os.path.join(folder, "watched")):
            sys.stderr.write("whynan: a process of this run may go undiagnosed: " + obstacle + "\n")
            return
        sys.stderr.write("whynan: the script was not run: " + obstacle + "\n")
        sys.stderr.flush()
        os.close(os.open(os.path.join(folder, "refused"), os.O_CREAT | os.O_WRONLY, 0o600))
        os._exit(2)


def _obstacle() -> str:
    from importlib import util

    if sys.version_info[:2] < _OLDEST_PYTHON:
        version = ".".join(map(str, sys.version_info[:2]))
        mend = "python3.11 -m venv .venv && .venv/bin/pip install whynan"
        return sys.executable + " is Python " + version + ", and whynan needs 3.11 or newer. To make one: " + mend
    missing = " ".join(
        name for name in ("numpy", "safetensors", "rich", "jinja2", "msgspec") if not util.find_spec(name)
    )
    return missing and "its Python lacks packages that a report needs: " + sys.executable + " -m pip install " + missing


def _boot() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    if os.environ.get("WHYNAN_RUN") and sys.prefix != os.environ.get("WHYNAN_HOME", sys.prefix):
        sys.meta_path.insert(0, _Gate())
    if os.environ.get("WHYNAN_RUN") and sys.version_info[:2] >= _OLDEST_PYTHON:
        try:
            _load_package(os.path.dirname(os.path.dirname(here)))
            __import__("whynan.child.arming").child.arming.wait_for_torch()
        except Exception as error:
            sys.stderr.write("whynan: could not start in this process: " + repr(error) + "\n")
    # Run the user's own sitecustomize, which this one shadows.
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


def _load_package(folder: str) -> None:
    """By its path, since the command may run a Python that does not have whynan installed."""
    from importlib import util

    spec = util.spec_from_file_location("whynan", os.path.join(folder, "__init__.py"))
    if spec is not None and spec.loader is not None:
        sys.modules["whynan"] = util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["whynan"])


_boot()
