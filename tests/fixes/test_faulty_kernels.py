"""A convolution that is broken in several layers: the first is named, and one-line fixes lead."""

import warnings

import pytest
import torch
from patching import healed_source, report_for

from whynan.report import terminal

# The second faulty layer lies on a branch that the value's way back to its birth does not pass.
NET = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(1, 2, 1), nn.Conv2d(4, 1, 1)
        self.down, self.deep, self.up = nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 1)
    def forward(self, x):
        skip = self.down(self.stem(x))
        return self.head(t.cat([self.up(skip), self.deep(skip)], 1))
net = Net()
opt = t.optim.SGD(net.parameters(), 0.01)
with t.autocast("cpu", dtype=t.float16):
    loss = net(t.rand(2, 1, 3, 3)).float().square().mean()
update(loss)
"""
pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def faulty_onednn(monkeypatch):
    def convolution(x, weight, *rest):
        output = torch._convolution(x, weight, *rest, False, False, True, True)
        if torch.backends.mkldnn.enabled and x.dtype is torch.float16 and weight.shape[:2] == (2, 2):
            output.view(torch.int16).fill_(0x7E00)
        return output

    monkeypatch.setattr(torch.backends.mkldnn, "enabled", True)  # A patched script turns it off.
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):
            library.impl("convolution", convolution, "CPU")
        yield


def library_off(report):
    return next(fix for fix in report.fixes if fix.summary == "oneDNN off")


def test_the_first_layer_is_named_with_the_others_and_one_line_fixes_come_before_modules(tmp_path):
    report = report_for(tmp_path, NET)

    assert (report.cause, report.birth.module) == ("kernel", "down")
    assert report.notes == ("This is the first of 3 layers that fail, even on finite operands. Also: `up`, `deep`.",)
    assert {fix.summary for fix in report.fixes[:3] if fix.helped} == {"bfloat16", "autocast off", "oneDNN off"}
    assert report.fixes[3].summary.startswith("float32 for")
    screen = terminal.as_text(report)
    assert all(fix.summary in screen for fix in report.fixes[:3]) and "float32 for" not in screen
    assert (report.precision.autocast, report.precision.weights) == (("float16",), ("float32",))
    assert report.birth.operands["input"] == "float16 [2, 2, 3, 3]"
    assert torch.backends.mkldnn.enabled
    assert "\nt.backends.mkldnn.enabled = False\n" in healed_source(tmp_path, library_off(report))


def test_a_flag_that_the_script_sets_is_changed_where_it_is_set(tmp_path):
    report = report_for(tmp_path, f"from torch.backends import mkldnn\nmkldnn.enabled = True{NET}")

    source = healed_source(tmp_path, library_off(report))

    assert source.count("mkldnn.enabled") == 1 and "\nmkldnn.enabled = False\n" in source


def test_a_flag_that_an_option_decides_is_not_written_over(tmp_path):
    fix = library_off(report_for(tmp_path, f"t.backends.mkldnn.enabled = len(__name__) > 0{NET}"))

    assert fix.helped and not fix.is_patch
