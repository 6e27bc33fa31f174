"""A setting is changed where it is set, however it gets from there to the optimizer or to autocast."""

import sys
import textwrap

import pytest
from harness import run_whynan, write_script
from patching import START, healed_source, report_for

from whynan.records import ArgumentEdit
from whynan.source.patch import Patch

DIVERGES = """
net, x = nn.Linear(3, 1), t.randn(32, 3)
opt = t.optim.SGD(net.parameters(), {rate})
for _ in range(80):
    update((net(x) - 1).square().mean())
"""
HERE = "import json, os, pathlib, tomllib, yaml\nhere = pathlib.Path(__file__).parent\n"
FLAGS = "import argparse\nflags = argparse.ArgumentParser()\n"


def first_fix(folder, setup, rate):
    return report_for(folder, textwrap.dedent(setup) + DIVERGES.format(rate=rate)).fixes[0]


IN_CODE = {
    "a constant": ("RATE = 5.0", "lr=RATE", "RATE = 0.5"),
    "a factor": ("BASE, batch = 2.5, 2", "lr=BASE * batch", "BASE, batch = 0.25, 2"),
    "a flag's default": (
        FLAGS + "flags.add_argument('--step-size', default=5.0)",
        "flags.parse_args([]).step_size",
        "default=0.5)",
    ),
    "a dataclass": (
        "import dataclasses\n@dataclasses.dataclass\nclass Options:\n    decay: float = 5.0\n    speed: float = 5.0",
        "Options().speed",
        "decay: float = 5.0\n    speed: float = 0.5",
    ),
    "a dataclass that is given it": (
        "import dataclasses\n@dataclasses.dataclass\nclass Options:\n    lr: float = 5.0\noptions = Options(lr=5.0)",
        "options.lr",
        "lr: float = 5.0\noptions = Options(lr=0.5)",
    ),
    "a property": (
        "class Options:\n    base, batch = 2.5, 2\n    @property\n    def lr(self): return self.base * self.batch",
        "Options().lr",
        "base, batch = 0.25, 2",
    ),
    "a function": ("def rate_at(step, peak=5.0): return peak * min(1, step)", "rate_at(3)", "peak=0.5)"),
    "a table": ("options = {'momentum': 0.0, 'lr': 5.0}", "**options", "'lr': 0.5}"),
    "a string": (
        'import json\noptions = json.loads(\'{"a": 5.0, "lr": 5.0}\')',
        "options['lr']",
        '"a": 5.0, "lr": 0.5}',
    ),
}


@pytest.mark.parametrize("name", IN_CODE)
def test_in_code(name, tmp_path):
    setup, rate, expected = IN_CODE[name]
    assert expected in healed_source(tmp_path, first_fix(tmp_path, setup, rate))


def test_a_position_that_happens_to_equal_the_rate_is_not_edited(tmp_path):
    report = report_for(tmp_path, "words = 'job 5'.split() * 3" + DIVERGES.format(rate="float(words[5])"))
    assert report.onset is not None and not any("words[0." in (fix.diff or "") for fix in report.fixes)


def test_a_schedule_written_by_hand_is_followed_and_not_the_optimizers_placeholder(tmp_path):
    schedule = "    for group in opt.param_groups:\n        group['lr'] = PEAK * min(1, (_ + 1) / 4)\n    update("
    fixes = report_for(tmp_path, "PEAK = 5.0" + DIVERGES.format(rate="lr=0.0").replace("    update(", schedule)).fixes
    assert not any("warm" in fix.summary for fix in fixes)
    assert "PEAK = 0.5\n" in healed_source(tmp_path, fixes[0])


def test_of_several_groups_the_one_that_diverges_is_slowed(tmp_path):
    groups = "groups = [{'params': [net.bias]}, {'params': [net.weight], 'lr': FAST}]\nopt = t.optim.SGD(groups,"
    body = "FAST = 5.0" + DIVERGES.format(rate=0.01).replace("opt = t.optim.SGD(net.parameters(),", groups)
    healed = healed_source(tmp_path, report_for(tmp_path, body).fixes[0])
    assert "FAST = 0.5\n" in healed and "groups, 0.01)" in healed


def test_through_arguments_and_attributes(tmp_path):
    body = """
        class Job:
            def __init__(self, size, pace=1.0):
                self.pace = pace
            def optimizer(self):
                return t.optim.SGD(net.parameters(), lr=self.pace)
        def main(quickness):
            return Job(5.0, pace=quickness)
        job = main(5.0)
    """
    source = textwrap.dedent(body) + DIVERGES.replace("t.optim.SGD(net.parameters(), {rate})", "job.optimizer()")
    healed = healed_source(tmp_path, report_for(tmp_path, source).fixes[0])
    assert "job = main(0.5)" in healed and "Job(5.0" in healed


YAML = "yaml.safe_load((here / 'job.yaml').read_text())['optim']['lr']"
IN_FILES = {
    "yaml": ("job.yaml", "# lr: 5.0\noptim:\n  lr: 5.0  # as in the paper\n  note: 'lr: 5.0'\n", YAML, "lr: 0.5  # as"),
    "yaml in one line": ("job.yaml", "optim: {clip: 5.0, lr: 5.0}", YAML, "{clip: 5.0, lr: 0.5}"),
    "yaml from Windows": (
        "job.yaml",
        "\ufeff# Größe\r\noptim:\r\n  lr: 5.0\r\n",
        YAML,
        "\ufeff# Größe\r\noptim:\r\n  lr: 0.5\r\n",
    ),
    "json": (
        "job.json",
        '{"url": "a#b", "lr": 5.0}',
        "json.loads((here / 'job.json').read_text()).get('lr', 1.0)",
        '"lr": 0.5}',
    ),
    "toml": (
        "job.toml",
        "[optim]\nlr = 5.0 # fast\n",
        "tomllib.loads((here / 'job.toml').read_text())['optim']['lr']",
        "lr = 0.5 # fast",
    ),
}


@pytest.mark.parametrize("name", IN_FILES)
def test_in_a_file_whose_other_bytes_stay(name, tmp_path):
    file, text, rate, expected = IN_FILES[name]
    (tmp_path / file).write_bytes(text.encode())
    fix = first_fix(tmp_path, HERE, rate)
    script = (tmp_path / "train.py").read_text()
    assert "`lr`: `0.5` for `5.0`" in fix.summary and fix.edits[0].file.endswith(file)
    assert healed_source(tmp_path, fix) == script
    written = (tmp_path / file).read_bytes().decode()
    assert expected in written and written.replace("0.5", "5.0") == text


def test_a_small_number_stays_a_number_in_yaml(tmp_path):
    (tmp_path / "job.yaml").write_text("optim:\n  lr: 0.00005\n")
    fix = first_fix(tmp_path, HERE + "SCALE = 100_000\n", f"{YAML} * SCALE")
    healed_source(tmp_path, fix)
    assert (tmp_path / "job.yaml").read_text() == "optim:\n  lr: 0.000005\n"


def test_the_range_that_a_rate_is_drawn_from_is_not_taken_for_the_rate(tmp_path):
    fix = first_fix(tmp_path, "import random\nrate = random.Random(0).uniform(0.001, 6.0)", "rate")
    assert fix.summary.startswith("a lower learning rate than 5") and not fix.is_patch


def test_a_rate_whose_source_is_not_found_is_not_written_over(tmp_path, monkeypatch):
    monkeypatch.setenv("PACE", "5.0")
    fix = first_fix(tmp_path, "import os", "float(os.environ['PACE'])")
    assert fix.summary == "a lower learning rate than 5" and "did not find" in fix.remark and not fix.is_patch


@pytest.mark.parametrize(
    ("words", "new"),
    [(["--rate", "5.0"], ["--rate", "0.5"]), (["--rate=5.0"], ["--rate=0.5"]), (["-r", "5"], ["-r", "0.5"])],
)
def test_on_the_command_line(words, new, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--seed", "5", *words])
    setup = (
        FLAGS + "flags.add_argument('-r', '--rate', dest='lr', type=float, default=5.0)\nflags.add_argument('--seed')"
    )
    fix = first_fix(tmp_path, setup, "flags.parse_args().lr")
    assert (fix.edits, fix.arguments) == ((), (ArgumentEdit(old=tuple(words), new=tuple(new)),))
    assert Patch(tmp_path, False).with_fix(fix).command_for(["python", *sys.argv])[-len(new) :] == new


def test_the_programs_own_switch_for_clipping_is_used(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    setup = FLAGS + "flags.add_argument('--clip-grad', type=float, default=None)\nargs = flags.parse_args()\n"
    clipping = (
        "    if args.clip_grad is not None:\n        nn.utils.clip_grad_norm_(net.parameters(), args.clip_grad)\n"
    )
    start = START.replace("    opt.step()", clipping + "    opt.step()")
    fixes = report_for(tmp_path, setup + DIVERGES.format(rate=5.0), start).fixes
    (clip,) = (fix for fix in fixes if "clip" in fix.summary)
    assert (clip.edits, clip.arguments) == ((), (ArgumentEdit(old=(), new=("--clip-grad", "1.0")),))


OVERFLOWS = """
net = nn.Linear(3, 3)
opt = t.optim.SGD(net.parameters(), 1e-12)
options = yaml.safe_load((here / "job.yaml").read_text())
with t.autocast("cpu", {autocast}):
    result = net(t.full((2, 3), 900.0))
update((result * result * 1e3).float().mean())
"""


@pytest.mark.parametrize(
    ("text", "autocast", "expected"),
    [
        ("kind: float16", "getattr(t, options['kind'])", "kind: bfloat16"),
        ("kind: fp16", "{'fp16': t.half, 'bf16': t.bfloat16}[options['kind']]", "kind: bf16"),
        ("amp: true", "t.half, enabled=options['amp']", "amp: false"),
    ],
)
def test_a_dtype_is_changed_in_the_file_that_chose_it(text, autocast, expected, tmp_path):
    (tmp_path / "job.yaml").write_text(text)
    fixes = report_for(tmp_path, HERE + OVERFLOWS.format(autocast=autocast)).fixes
    fix = next(fix for fix in fixes if fix.edits and fix.edits[0].file.endswith("job.yaml"))
    assert not any("options" in edit.old and "options" not in edit.new for each in fixes for edit in each.edits)
    healed_source(tmp_path, fix)
    assert (tmp_path / "job.yaml").read_text() == expected


TWO_RATES = f"""{START}
import yaml
options = yaml.safe_load(open("job.yaml"))
{DIVERGES.format(rate="options['second']['lr']")}
"""


def test_where_two_settings_could_be_the_source_the_check_tries_each(tmp_path):
    write_script(tmp_path, TWO_RATES)
    (tmp_path / "job.yaml").write_text("first:\n  lr: 5.0\nsecond:\n  lr: 5.0\n")
    assert "job.yaml:2" in run_whynan("train.py", cwd=tmp_path).stderr
    assert run_whynan("fix", "--check", "--apply", cwd=tmp_path).returncode == 0
    assert (tmp_path / "job.yaml").read_text() == "first:\n  lr: 5.0\nsecond:\n  lr: 0.5\n"


HYDRA = f"""{START}
import hydra

@hydra.main(config_path="conf", config_name="main", version_base=None)
def main(cfg):
    global opt
    net, x = nn.Linear(3, 1), t.randn(32, 3)
    opt = hydra.utils.instantiate(cfg.optimizer, net.parameters())
    for _ in range(80):
        update((net(x) - 1).square().mean())
main()
"""


@pytest.mark.parametrize("override", [[], ["optimizer.lr=6.0"]], ids=["its file", "an override"])
def test_under_hydra(override, tmp_path):
    pytest.importorskip("hydra")
    write_script(tmp_path, HYDRA)
    (group := tmp_path / "conf" / "optimizer").mkdir(parents=True)
    (group.parent / "main.yaml").write_text("defaults:\n  - optimizer: sgd\n")
    for name in ("sgd", "unused"):
        (group / f"{name}.yaml").write_text("_target_: torch.optim.SGD\nlr: 5.0\n")
    assert run_whynan("train.py", *override, cwd=tmp_path).returncode == 3
    done = run_whynan("fix", "--check", cwd=tmp_path)
    assert done.returncode == 0 and "unused" not in done.stderr
    if override:
        assert done.stdout == "" and done.stderr.endswith("train.py optimizer.lr=0.6\n")
        assert run_whynan("fix", "--check", "--apply", cwd=tmp_path).returncode == 1
    else:
        assert "+++ b/conf/optimizer/sgd.yaml" in done.stdout and "+lr: 0.5" in done.stdout
