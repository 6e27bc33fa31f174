"""Verdicts and edits for a bad value that was made before the step which shows it, or that is in several places."""

import textwrap

import pytest
import torch
from patching import healed_source, report_for

from scripts import screen_of

NET = "net = nn.Linear(4, 1)\nopt = t.optim.SGD(net.parameters(), 1e-3)\n"
# So many calls without gradients take more than one tape.
ROLLOUT = """
{before}
for step in range(3):
    {start}
    with t.no_grad():
        for turn in range({turns}):
            state = t.randn(4) * (step != 2 or turn not in {zeros})
            state = state / state.norm()
            row = state + 0.01 * net(state)
            {keep}
    update(net({batch}).square().mean())
"""
STORES = {
    "a list": {"before": "", "start": "rows = []", "keep": "rows.append(row)", "batch": "t.stack(rows)"},
    "a new tensor": {"before": "", "start": "rows = t.zeros(70, 4)", "keep": "rows[turn] = row", "batch": "rows"},
    "one tensor": {"before": "rows = t.zeros(70, 4)", "start": "pass", "keep": "rows[turn] = row", "batch": "rows"},
}


def rollout(store, turns=70, zeros=(5,)):
    return NET + ROLLOUT.format(turns=turns, zeros=zeros, **STORES[store])


def fix_with(report, words):
    return next(fix for fix in report.fixes if words in fix.summary)


@pytest.mark.parametrize("zeros", [(5,), (5, 40, 68)])
@pytest.mark.parametrize("store", STORES)
def test_a_guard_on_an_earlier_tape_reaches_the_loss_and_float64_is_still_no_help(store, zeros, tmp_path):
    report = report_for(tmp_path, rollout(store, zeros=zeros))
    assert report.fixes[0].verified and not fix_with(report, "float64").helped
    assert "state / state.norm().clamp(min=1e-8)" in healed_source(tmp_path, report.fixes[0])


def test_a_guard_is_not_tried_when_the_step_also_reads_a_value_that_no_tape_reaches(tmp_path):
    body = rollout("a list", 200, (5, 199)).replace("t.stack(rows)", "t.stack(rows[::-1])")
    guard = fix_with(report_for(tmp_path, body), "state.norm().")
    assert guard.outcome == "not tried" and "bad before it began" in guard.remark
    healed_source(tmp_path, guard)


def test_a_wider_dtype_does_not_work_by_losing_a_write_to_a_buffer(tmp_path):
    body = """
        class Queue(nn.Linear):
            def forward(self, x):
                return super().forward(x + self.past.mean(0))
        net = Queue(4, 1)
        net.register_buffer("past", t.zeros(8, 4))
        opt = t.optim.SGD(net.parameters(), 1e-3)
        for step in range(6):
            x = t.randn(4) * (step != 3)
            update(net(x).square().mean())
            net.past[step] = x / x.norm()
    """
    report = report_for(tmp_path, body)
    assert report.fixes[0].verified and fix_with(report, "float64").outcome == "no help"


def test_a_guard_in_set_up_ranks_above_leaving_out_the_items_that_meet_its_value(tmp_path):
    body = """
        y = t.arange(40) % 2
        y[27] = 2
        weights = 1 / t.bincount(y[:10], minlength=3).float()
        net = nn.Linear(4, 3)
        opt = t.optim.SGD(net.parameters(), 1e-3)
        for v, label in DataLoader(TensorDataset(t.randn(40, 4), y), 4):
            update(fn.cross_entropy(net(v), label, weights))
    """
    report = report_for(tmp_path, body)
    assert fix_with(report, "leave out item 27").helped
    assert report.fixes[0].outcome == "not tried" and not any(fix.summary == "float64" for fix in report.fixes)
    assert "== 0, 1)" in healed_source(tmp_path, report.fixes[0])


ACCUMULATION = """
rows = t.rand(48, 4) + 1
rows[[17, 22, 41], 1] = {bad}
for number, (v,) in enumerate(DataLoader(TensorDataset(rows), 4)):
    net({use}).square().mean().backward()
    if number % 2:
        opt.step()
        opt.zero_grad()
"""


@pytest.mark.parametrize(("bad", "use"), [("t.nan", "v"), ("0", "v.log()")])
def test_bad_items_in_two_micro_batches_of_a_step_are_all_found(bad, use, tmp_path):
    fix = fix_with(report_for(tmp_path, NET + ACCUMULATION.format(bad=bad, use=use)), "leave out")
    assert (fix.summary, fix.outcome) == ("leave out items 17, 22, 41", "not tried")


@pytest.fixture
def empty_is_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("empty_is_nan")
@pytest.mark.parametrize("building", ["with t.device('meta'):\n    net = Scaled()", 'net = Scaled(device="meta")'])
def test_a_buffer_that_to_empty_left_unwritten_gets_advice(building, tmp_path):
    body = f"""
class Scaled(nn.Linear):
    def __init__(self, device=None):
        super().__init__(4, 1, device=device)
        self.register_buffer("scale", t.ones(4, device=device), persistent=False)
    def forward(self, x):
        return super().forward(x * self.scale)
{building}
net.to_empty(device="cpu")
net.load_state_dict(nn.Linear(4, 1).state_dict())
opt = t.optim.SGD(net.parameters(), 1e-3)
update(net(t.randn(5, 4)).mean())
"""
    (fix,) = report_for(tmp_path, body).fixes
    assert fix.summary.startswith("compute `scale` again after `to_empty`") and not fix.is_patch


def test_an_average_that_went_bad_many_writes_ago_points_to_a_rerun(tmp_path):
    body = """
        average = nn.BatchNorm1d(4).eval()
        for step in range(20):
            x = t.randn(2, 4)
            update((net(x) - (average(x) if step > 15 else 0)).square().mean())
            average.running_mean.lerp_(x[0] / (step != 3), 0.1)
    """
    report = report_for(tmp_path, NET + textwrap.dedent(body))
    assert report.cause == "bad-state" and "`whynan rerun`" in report.unseen[0]


def test_a_cast_that_overflows_is_not_offered_a_detour_through_float32(tmp_path):
    report = report_for(tmp_path, NET + "update(net(t.full((4,), 1e5).to(t.half).float()).mean())")
    assert report.cause == "overflow" and not any(".float().to(" in fix.summary for fix in report.fixes)


def test_a_value_that_arrived_bad_is_not_replaced(tmp_path):
    report = report_for(tmp_path, rollout("a list", 200))
    assert not any(fix.is_patch for fix in report.fixes)
    assert "zeros in their place would be learnt as data" in " ".join(screen_of(report).split())
