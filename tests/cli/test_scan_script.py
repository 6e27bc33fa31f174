"""`whynan scan train.py` finds the loaders by itself, and changes no file."""

import json
import sys
import textwrap
from pathlib import Path

import pytest
from harness import diagnose_script, run_whynan

from whynan.report import terminal

START = """\
import sys, tempfile, pathlib, torch
from torch.utils.data import DataLoader, Dataset
class Rows(Dataset):
    def __init__(self, bad, count=8):
        self.bad, self.count = bad, count
    def __len__(self):
        return self.count
    def __getitem__(self, index):
        return {"x": torch.arange(1.0, 4.0) / (index != self.bad)}
net = torch.nn.Linear(3, 1)
optimizer = torch.optim.SGD(net.parameters(), 0.01)
def train(loader):
    for batch in loader:
        try:
            net(batch["x"]).sum().backward()
        except Exception:
            pass
        optimizer.step()
        pathlib.Path("trained").touch()
"""


@pytest.fixture
def scan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(body, *arguments):
        Path("train.py").write_text(START + textwrap.dedent(body))
        done = run_whynan("scan", "--json", "--workers=0", "train.py", *arguments, cwd=tmp_path)
        status, splits = done.returncode, json.loads(done.stdout)["splits"]
        bad = {s["source"]: [item["index"] for f in s["findings"] for item in f["items"]] for s in splits}
        return status, bad, [note for split in splits for note in split["notes"] + split["unread"]]

    return run


def test_each_split_is_scanned_by_its_name_with_the_scripts_own_arguments(scan):
    body = """
        def main(bad):
            loaders = {name: DataLoader(Rows(item), 4) for name, item in (("train", bad), ("valid", None))}
            next(iter(loaders["train"]))
            test_loader = DataLoader(Rows(1))
            train(loaders["train"])
        if __name__ == "__main__":
            main(int(sys.argv[sys.argv.index("--limit") + 1]))
    """
    arguments = list(sys.argv)
    assert scan(body, "--limit", "6")[:2] == (1, {'loaders["train"]': [6], 'loaders["valid"]': [], "test_loader": [1]})
    assert not Path("trained").exists() and sys.argv == arguments


def test_a_module_is_run_as_python_runs_it(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/parts.py").write_text(START)
    (tmp_path / "project/train.py").write_text("from .parts import *\ntrain(DataLoader(Rows(int(sys.argv[2]))))")
    done = run_whynan("scan", "--json", "--workers=0", "-m", "project.train", "--bad", "5", cwd=tmp_path)
    (split,) = json.loads(done.stdout)["splits"]
    assert [item["index"] for finding in split["findings"] for item in finding["items"]] == [5]


def test_the_scan_is_made_while_the_scripts_files_exist(scan):
    body = """
        with tempfile.TemporaryDirectory() as folder:
            Rows.__getitem__ = lambda self, index: {"x": torch.load(f"{folder}/x.pt")}
            torch.save(torch.arange(3.0), f"{folder}/x.pt")
            train(DataLoader(Rows(None)))
    """
    assert scan(body) == (0, {"loader": []}, [])


def test_a_script_that_dies_is_scanned_as_far_as_it_got_and_the_scan_says_so(scan):
    status, bad, notes = scan("loader = DataLoader(Rows(2))\n1 / 0")
    assert (status, bad) == (1, {"loader": [2]}) and "failed with ZeroDivisionError" in notes[0]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_both_splits_of_a_trainer_are_scanned(scan):
    pytest.importorskip("transformers")
    body = """
        from transformers import Trainer, TrainingArguments
        class Model(torch.nn.Linear):
            def forward(self, x):
                return {"loss": super().forward(x).sum()}
        settings = TrainingArguments("out", report_to=[], use_cpu=True, disable_tqdm=True)
        trainer = Trainer(Model(3, 1), settings, train_dataset=Rows(3), eval_dataset=Rows(5))
        trainer.train()
    """
    assert scan(body)[1] == {"trainer.train_dataset": [3], "trainer.eval_dataset": [5]}


def test_a_report_that_blames_an_item_says_how_to_find_the_others(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(START + "train(DataLoader(Rows(5), 4))")
    assert "Next: run `whynan scan`" in terminal.as_text(diagnose_script("train.py"))


@pytest.mark.slow
def test_a_loader_that_is_built_after_long_epochs_is_scanned_too(scan):
    body = """
        for epoch in range(30):
            train(DataLoader(Rows(None), sampler=torch.utils.data.RandomSampler(range(8), True, 10**6)))
        valid = DataLoader(Rows(5))
        if len(sys.argv) > 1:
            test = DataLoader(Rows(None))
    """
    status, bad, _ = scan(body)
    assert (status, bad["valid"]) == (1, [5]) and not Path("trained").exists()


@pytest.mark.slow
def test_a_script_that_is_stopped_before_its_last_loader_is_not_called_clean(scan):
    body = """
        import whynan.commands.scan.scripts as scanning
        scanning.TRAINING_SECONDS = 0.1
        loader = DataLoader(Rows(None))
        while True:
            train(loader)
        valid = DataLoader(Rows(None))
    """
    status, bad, notes = scan(body)
    assert (status, bad) == (1, {"loader": []}) and "train.py:26 was not built" in notes[-1]
