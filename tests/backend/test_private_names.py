"""The table of private names is complete, holds for what is installed, and a missing name is reported."""

import ast
import json
import re
from pathlib import Path

import pytest
import torch
from harness import diagnose

import whynan
from whynan.backend import private_names
from whynan.backend.private_names import NeededNames
from whynan.cli.main import main

SOURCE = Path(whynan.__file__).parent
# Some supported release lacks these, so the code asks before it uses them.
ASKED_FOR = {
    "_FrameAction",
    "_FrameExecStrategy",
    "_LightningModuleWrapperBase",
    "_expired",
    "_fix_weakref",
    "_storage_Use_Count",
    "_top_saved_tensors_default_hooks",
    "_torchdynamo_wrapper_id",
}
# Python's, whynan's own, a module's name in an import, or half a name in an f-string.
NOT_THEIRS = {"_getframe", "_counts_before_a_skip", "_variable", "_python_dispatch", "_optimizer_step_", "_hooks"}


@pytest.mark.parametrize("file", ["backend/torch_compat.py", "backend/engines.py", "resuming/frameworks.py"])
def test_every_private_name_in_use_is_in_the_table(file):
    nodes = list(ast.walk(ast.parse((SOURCE / file).read_bytes())))
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    used |= {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    listed = {name for entry in private_names.TABLE for name in re.findall(r"\w+", entry.names)}
    assert {name for name in used if re.fullmatch(r"_[^_]\w*", name)} - listed - ASKED_FOR - NOT_THEIRS == set()


@pytest.mark.parametrize("package", private_names.PACKAGES)
def test_the_installed_release_has_them_all(package):
    if not private_names.check(package):
        pytest.skip(f"needs {package}")
    assert private_names.shortfall(package) == ""


@pytest.fixture
def outdated_table(monkeypatch):
    gone = (
        NeededNames("updates", "torch/amp/grad_scaler.py", "_scale _cur_scale"),
        NeededNames("the tape", "", "_C._gone"),
    )
    monkeypatch.setattr(private_names, "TABLE", gone)


@pytest.mark.usefixtures("outdated_table")
def test_doctor_names_what_is_missing(capsys, monkeypatch):
    monkeypatch.setattr("whynan.commands.doctor.doctor.cases", list)
    main(["doctor", "--device", "cpu"])
    assert "torch  lacks _cur_scale (for updates)\n  torch  lacks _C._gone (for the tape)" in capsys.readouterr().out
    main(["doctor", "--device", "cpu", "--json"])
    found = json.loads(capsys.readouterr().out)["private_names"]
    assert [each["missing"] for each in found] == [["_cur_scale"], ["_C._gone"]]


@pytest.mark.usefixtures("outdated_table")
@pytest.mark.parametrize(("version", "lines"), [("2.13.0", 0), ("3.0.0", 1)])
def test_a_later_torch_that_lacks_a_name_gets_one_line_and_is_still_watched(version, lines, capsys, monkeypatch):
    def train():
        weight = torch.zeros(1, requires_grad=True)
        weight.log().sum().backward()
        torch.optim.SGD([weight]).step()

    monkeypatch.setattr(torch, "__version__", version)
    assert diagnose(train).cause == "domain"
    assert capsys.readouterr().err.count("lacks _cur_scale (for updates); _C._gone (for the tape)") == lines
