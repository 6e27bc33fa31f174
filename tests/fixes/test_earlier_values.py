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
    assert report.fixes[0].verified and not fix_with(report, "float64").verified
    assert "state / (state.norm() + 1e-6)" in healed_source(tmp_path, report.fixes[0])


def test_a_guard_is_not_tried_when_the_step_also_reads_a_value_that_no_tape_reaches(tmp_path):
    body = rollout("a list", 200, (5, 199)).replace("t.stack(rows)", "t.stack(rows[::-1])")
    guard = fix_with(report_for(tmp_path, body), "+ 1e-6")
    assert guard.outcome == "not tried" and "bad before it began" in guard.remark
    healed_source(tmp_path, guard)


def test_zeros_for_an_old_value_lead_to_the_birth_of_a_new_one(tmp_path):
    zeros = fix_with(report_for(tmp_path, rollout("a list", 200, (5, 199))), "zeros")
    assert (zeros.outcome, zeros.next_birth.expression) == ("no help", "state / state.norm()")


def test_zeros_replace_every_bad_value_from_that_line(tmp_path):
    assert fix_with(report_for(tmp_path, rollout("a list", 200, (5, 40, 130))), "zeros").verified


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
    assert fix_with(report, "leave out item 27").verified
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
def test_bad_items_in_two_micro_batches_of_a_step_are_all_found_and_left_out(bad, use, tmp_path):
    fix = fix_with(report_for(tmp_path, NET + ACCUMULATION.format(bad=bad, use=use)), "leave out")
    assert (fix.summary, fix.outcome) == ("leave out items 17, 22, 41", "not tried")
    healed_source(tmp_path, fix)


def test_zeros_are_tried_in_every_micro_batch(tmp_path):
    fix = fix_with(report_for(tmp_path, NET + ACCUMULATION.format(bad="t.nan", use="v")), "zeros")
    assert fix.verified
    healed_source(tmp_path, fix)


def test_every_bad_tensor_of_a_checkpoint_is_cleaned_in_the_trial_as_in_the_edit(tmp_path):
    state = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)).state_dict()
    state["0.weight"][0, 0] = state["1.weight"][0, 3] = torch.nan
    torch.save(state, tmp_path / "last.pt")
    body = f"""
        net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
        net.load_state_dict(t.load({str(tmp_path / "last.pt")!r}))
        opt = t.optim.SGD(net.parameters(), 1e-3)
        update(net(t.randn(5, 4)).square().mean())
    """
    fix = fix_with(report_for(tmp_path, body), "and likewise in 1 more")
    assert fix.verified
    healed_source(tmp_path, fix)


@pytest.mark.parametrize(
    ("making", "expected"),
    [
        ("rows = t.from_numpy(table)", "rows = t.from_numpy(table).nan_to_num(0, 0, 0)"),
        ("rows = t.tensor(table)\nfor j in (1, 2):\n    rows[30, j] = t.nan", "\nrows.nan_to_num_(0, 0, 0)\nfor at"),
        ("rows = t.tensor(table)\nside = rows[:, 2:]\nside[0] = 2", "\nrows.nan_to_num_(0, 0, 0)\nfor at"),
    ],
)
def test_data_that_is_batched_by_hand_is_cleaned_where_it_is_complete(making, expected, tmp_path):
    table = "import numpy as np\ntable = np.ones((40, 4), 'float32')\ntable[35, 0] = np.nan\n"
    loop = "\nfor at in range(0, 40, 4):\n    update(net(rows[at : at + 4]).mean())"
    fix = fix_with(report_for(tmp_path, NET + table + making + loop), "zeros")
    assert fix.verified and expected in healed_source(tmp_path, fix)


def test_a_tensor_is_not_cut_off_from_an_array_that_is_filled_later(tmp_path):
    body = """
        import numpy as np
        shard = np.zeros((8, 4), "float32")
        rows = t.from_numpy(shard)
        for value in (1, 2, np.nan):
            shard[:] = value
            update(net(rows[:4]).mean())
    """
    assert not fix_with(report_for(tmp_path, NET + textwrap.dedent(body)), "zeros").edits


def test_a_fix_with_no_line_to_edit_says_that_it_is_no_patch(tmp_path):
    report = report_for(tmp_path, rollout("a list", 200))
    assert not any(fix.edits for fix in report.fixes)
    assert " ".join(screen_of(report).split()).count("an experiment, not a patch") == len(report.fixes) > 0


@pytest.fixture
def empty_is_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("empty_is_nan")
@pytest.mark.parametrize("building", ["with t.device('meta'):\n    net = Scaled()", 'net = Scaled(device="meta")'])
def test_a_buffer_that_to_empty_left_unwritten_is_built_in_memory(building, tmp_path):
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
    assert building.replace("meta", "cpu") + '\nnet.to(device="cpu")' in healed_source(tmp_path, fix)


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
