"""Costly stretches go untaped after the allowance. That changes no bit, and no fault is lost or wrongly blamed."""

import gc
import runpy
import textwrap

import pytest
import torch
from harness import current_watcher, diagnose, diagnose_script, reports_in, run_whynan, write_script
from torch import nn

import whynan
from scripts import screen_of
from whynan.watcher import stretches

pytestmark = pytest.mark.usefixtures("aged")

START = """\
import copy, math, os, sys, time, torch
from torch import nn
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1), nn.Linear(4, 4))
opt = torch.optim.SGD(net.parameters(), 1e-3)
def update(loss):
    opt.zero_grad()
    loss.backward()
    opt.step()
"""
# Each divides by `gate`, which is 0 on one late step, on the line that says so.
PROGRAMS = {
    "replay": """
        memory = torch.ones(16, 4)
        for step in STEPS:
            for row in range(16):
                memory[row] = torch.rand(4) * gate(step) / gate(step)  # BIRTH
            update(net(memory[torch.randperm(16)]).square().mean())
    """,
    "rollout": """
        for step in STEPS:
            states = torch.rand(8, 4)
            with torch.no_grad():
                for row in range(8):
                    odds = net(states[row]).exp() * gate(step)
                    odds = odds / odds.sum()  # BIRTH
                    torch.multinomial(odds, 1).item()
            update(net(states).square().mean())
    """,
    "average": """
        slow = copy.deepcopy(net).requires_grad_(False)
        for step in STEPS:
            update(net(torch.rand(8, 4)).square().mean())
            for old, new in zip(slow.parameters(), net.parameters()):
                old.data.add_(new.data).mul_(gate(step)).div_(2 * gate(step))  # BIRTH
    """,
    "by hand": """
        del opt
        for step in STEPS:
            net.zero_grad()
            net(torch.rand(8, 4)).square().mean().backward()
            with torch.no_grad():
                for weight in net.parameters():
                    size = weight.grad.abs().sum().sqrt().square().add(1).mul(1).mul(gate(step))
                    weight -= 1e-3 * (weight.grad * gate(step) / size)  # BIRTH
    """,
    "inference": """
        with torch.no_grad():
            for step in STEPS:
                for _ in range(4):
                    x = torch.rand(2, 4) * gate(step) / gate(step)  # BIRTH
                    net(x).sum().item()
    """,
}
FAILING_STEP = 700


def program(folder, name, fails=True, pause=""):
    gate = f"STEPS = range({FAILING_STEP + 20})\ndef gate(step):\n    {pause}\n"
    gate += f"    return float(step != {FAILING_STEP if fails else -1})\n"
    body = "\n".join(line[8:] for line in PROGRAMS[name].splitlines())
    path = write_script(folder, START + gate + body)
    return path, next(number for number, line in enumerate(path.read_text().splitlines(), 1) if "BIRTH" in line)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_healthy_program_goes_untaped_and_computes_the_same_bits(name, tmp_path):
    path, _ = program(tmp_path, name, fails=False)
    plain, state = runpy.run_path(str(path))["net"].state_dict(), torch.get_rng_state()
    with whynan.watch(incident=False):
        watched = runpy.run_path(str(path))["net"].state_dict()
        assert current_watcher().stretches.untaped
    assert not torch._C._len_torch_function_stack()
    torch.testing.assert_close((watched, torch.get_rng_state()), (plain, state), rtol=0, atol=0)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_fault_in_an_untaped_stretch_stops_the_run_and_the_report_says_what_was_not_taped(name, tmp_path):
    path, line = program(tmp_path, name)
    report = diagnose_script(path)
    assert name == "inference" or abs(report.symptom.step - FAILING_STEP) <= 1
    (sentence,) = (sentence for sentence in report.unseen if "were not taped" in sentence)
    assert "whynan rerun" in sentence and "train.py:" in sentence
    assert not any(guess in screen_of(report) for guess in ("outside torch", "hardware", "never written"))
    taped = diagnose_script(path, tape_all=True)
    assert (taped.birth.line, taped.cause, taped.unseen) == (line, "zero-division", ())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["replay", "by hand"])
def test_after_the_real_allowance_a_rerun_names_the_line(name, tmp_path):
    pause = "if step == 1 and not vars(gate) and 'WHYNAN_REHEARSAL' not in os.environ: gate.slept = time.sleep(3)"
    path, line = program(tmp_path, name, pause=pause)
    assert run_whynan("--fix-seconds", 0, path, cwd=tmp_path).returncode == 3
    assert "were not taped" in reports_in(tmp_path)[0]["unseen"][-1]
    assert run_whynan("rerun", cwd=tmp_path).returncode == 3
    assert reports_in(tmp_path)[1]["birth"]["line"] == line


MADE_UNSEEN = {
    "the index of a loop": """
        for step in range(400):
            memory = torch.rand(9 if step == 390 else 8, 4)
            for rows in torch.randperm(len(memory)).split(4):  # ORIGIN
                scores = net(memory).sum(1)[rows]
                update(scores.mean() / scores.std())
    """,
    "a divisor": """
        for step in range(400):
            x = torch.rand(8, 4)
            count = (x < (step != 390)).float().sum()  # ORIGIN
            update(net(x).square().sum() / count)
    """,
    "a mask": """
        for step in range(400):
            x = torch.rand(8, 4)
            chosen = x < 0
            chosen[:, 0] = step != 390  # ORIGIN
            update(net(x)[chosen].mean())
    """,
}


@pytest.mark.parametrize("name", MADE_UNSEEN)
def test_the_source_tells_which_untaped_line_made_the_guilty_operand(name, tmp_path):
    path = write_script(tmp_path, START + textwrap.dedent(MADE_UNSEEN[name]))
    lines = path.read_text().splitlines()
    report = diagnose_script(path)
    assert "untaped" in report.unseen_kinds
    furthest = [stop for stop in report.trail if stop.role == "origin"][-1]
    assert "ORIGIN" in lines[furthest.line - 1]


def trained(step_of, steps=400):
    def block():
        torch.manual_seed(0)
        model, scale = nn.Linear(2, 1), torch.ones(2, requires_grad=True)
        optimizer = torch.optim.SGD([*model.parameters(), scale], 1e-3)
        for step in range(steps):
            x = torch.rand(4, 2) + 1 + 0 * torch.rand(4, 2)
            optimizer.zero_grad()
            step_of(step, model, scale, x)
            optimizer.step()

    return block


def test_what_gradients_flow_through_before_the_first_module_stays_taped():
    def step_of(step, model, scale, x):
        model(x * (scale * float(step != 390)).sqrt()).mean().backward()

    report = diagnose(trained(step_of))
    assert (report.step, report.cause, report.birth.op) == (390, "singular-gradient", "aten.div.Tensor")


def test_a_backward_pass_that_first_comes_in_an_untaped_stretch_still_has_its_loss_checked():
    def step_of(step, model, scale, x):
        (model(x).mean() if step < 390 else scale.sum() + torch.inf).backward()

    assert diagnose(trained(step_of)).symptom.kind == "loss"


def test_a_step_that_the_script_drops_by_hand_is_still_no_fault():
    def step_of(step, model, scale, x):
        loss = model(x).mean() / float(step != 790)
        loss.backward()
        sizes = [weight.grad.abs().add(1).mul(1).sqrt().square().add(1).mul(1).sum() for weight in model.parameters()]
        if not sum(size.add(1).mul(1).sub(1) for size in sizes).isfinite():
            for weight in model.parameters():
                weight.grad.zero_()

    with whynan.watch(incident=False):
        trained(step_of, 800)()
        assert current_watcher().stretches.costly_after(stretches.BACKWARD_PASS)


def test_a_mode_of_the_scripts_own_that_begins_in_an_untaped_stretch_gets_its_own_back():
    def step_of(step, model, scale, x):
        with torch.device("cpu"), torch.overrides.BaseTorchFunctionMode() as mode:
            model(x).mean().backward()
            assert torch.overrides._get_current_function_mode() is mode

    with whynan.watch(incident=False):
        trained(step_of)()
        assert current_watcher().stretches.untaped
    assert torch.overrides._get_current_function_mode() is None


class WithTable(nn.Linear):
    def __init__(self, write):
        super().__init__(2, 1)
        self.register_buffer("table", torch.ones(1 << 16))
        self.write, self.calls = write, 0

    def forward(self, x):
        self.calls += 1
        if self.calls == 40:
            self.write(self.table)
        return super().forward(x)


def fit(model, steps):
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for _ in range(steps):
        model(torch.ones(1, 2)).mean().backward()
        optimizer.step()


def test_a_constant_buffer_is_no_longer_copied():
    with whynan.watch(incident=False):
        fit(model := WithTable(id), 10)
        assert not current_watcher().roots.by_id[id(model)].buffers.copies


@pytest.mark.parametrize(
    ("write", "latest_step"),
    [(lambda table: table.sub_(2).sqrt_(), 39), (lambda table: table.data.sub_(2).sqrt_(), 257)],
)
def test_a_buffer_that_was_long_constant_is_still_watched(write, latest_step):
    report = diagnose(lambda: fit(WithTable(write), 400))
    assert report.symptom.kind == "buffer" and report.symptom.step <= latest_step


def test_a_bad_row_from_a_sparse_update_is_found_at_once():
    class Careless(torch.optim.SGD):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                rows = weight.grad.coalesce().indices()[0]
                weight.data[rows] /= (rows[:, None] != 77) * weight.data[rows]

    def block():
        table = nn.Embedding(100, 2, sparse=True)
        optimizer = Careless(table.parameters(), 0.1)
        for row in range(100):
            optimizer.zero_grad()
            table(torch.tensor([row])).sum().backward()
            optimizer.step()

    assert diagnose(block).symptom.step == 77


def test_an_incident_holds_the_rows_that_the_step_read_and_not_their_tensor(tmp_path):
    def block():
        memory, model = torch.ones(200_000, 16), nn.Linear(16, 1)
        memory[-1] = 0
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for last in (7, 8, -1):
            batch = memory[torch.tensor([0, 5, last])]
            model(batch / batch).mean().backward()
            optimizer.step()

    diagnose(block, incident=True, out=tmp_path)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors")) < 100_000
    assert run_whynan("replay", tmp_path, cwd=tmp_path).returncode == 0


def test_a_new_module_does_not_inherit_a_dead_ones_stretch_and_can_still_go_untaped():
    def evaluate(model, calls):
        with torch.no_grad():
            for _ in range(calls):
                model(torch.ones(2)).argmax().add(1).mul(2)

    with whynan.watch(incident=False):
        known = current_watcher().stretches
        for _ in range(2):
            # Alive together, so that they have more ids than there is room for stretches.
            models = [torch.nn.Linear(2, 2) for _ in range(200)]
            for model in models:
                evaluate(model, 2)
            del models, model
            for _ in range(8):
                current_watcher().start_new_tape(is_dropping=True)
            gc.collect()
        fresh = [torch.nn.Linear(2, 2) for _ in range(50)]
        assert not any(map(known.costly_after, fresh))
        evaluate(fresh[-1], 200)
        assert known.costly_after(fresh[-1]) in known.untaped
