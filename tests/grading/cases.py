"""Load a case, and copy it to where it can run."""

import importlib.util
import json
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

SOURCE_SUFFIXES = {".py", ".c", ".yaml", ".toml", ".json"}
TORCHRUN = "-m torch.distributed.run --nnodes=1 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
# Each keeps the lines where they are, so that a report's line numbers are those of the original.
MOVES_TO_DEVICE = (
    (r"(?m)^import torch$", r'\g<0>; torch.set_default_device("cuda")'),
    (r"""(["'])cpu\1""", '"cuda"'),
    (r"torch\.from_numpy\(", "torch.as_tensor("),
    (r"\.numpy\(\)", ".numpy(force=True)"),
)


@dataclass(frozen=True)
class Case:
    folder: Path
    truth: dict
    is_on_device: bool = False

    @property
    def name(self):
        return self.folder.name

    @property
    def is_faulty(self):
        return self.truth["verdict"] == "fault"

    @property
    def flags(self):
        """For whynan. A healthy run has to stay quiet even when it is watched for spikes."""
        return self.truth.get("launch", {}).get("flags", []) if self.is_faulty else ["--spikes"]

    @property
    def command(self):
        launch = self.truth.get("launch", {})
        torchrun = [*TORCHRUN.split(), f"--nproc-per-node={launch['nproc']}"] if "nproc" in launch else []
        return [sys.executable, *torchrun, "train.py", *launch.get("args", [])]

    def missing(self):
        """What the case needs and this machine lacks."""
        needs = self.truth.get("needs", [])
        return [need for need in needs if not (shutil.which if need == "cc" else importlib.util.find_spec)(need)]

    def locate(self, text):
        """The file name and the number of the one line that holds `text`."""
        hits = [
            (path.name, number)
            for path in sources_in(self.folder)
            for number, line in enumerate(path.read_text().splitlines(), 1)
            if text in line
        ]
        assert len(hits) == 1, f"{self.name}: {text!r} is on {len(hits)} lines"
        return hits[0]

    def copy_to(self, folder, is_fixed=False):
        """Without the truth. The fixed twin has the truth's own fix applied."""
        shutil.copytree(self.folder, folder, ignore=shutil.ignore_patterns("truth.json", "__pycache__", ".whynan"))
        for old, new in self.truth["fix"] if is_fixed else ():
            (holder,) = (path for path in sources_in(folder) if old in path.read_text())
            holder.write_text(holder.read_text().replace(old, new))
        for script in folder.glob("*.py") if self.is_on_device else ():
            for pattern, replacement in MOVES_TO_DEVICE:
                script.write_text(re.sub(pattern, replacement, script.read_text()))
        return folder


def sources_in(folder):
    return sorted(path for path in folder.iterdir() if path.suffix in SOURCE_SUFFIXES and path.name != "truth.json")


def load(*folders, is_on_device=False):
    """Every case at or under the folders."""
    files = sorted({file for folder in folders for file in Path(folder).rglob("truth.json")})
    assert files, f"there is no case under {folders}"
    return [Case(file.parent, json.loads(file.read_text()), is_on_device) for file in files]
