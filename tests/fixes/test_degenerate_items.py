"""One empty mask or blank slice: the patch is short, and the item is named no more widely than it fails."""

import textwrap

import pytest
from patching import START, healed_source, report_for

MASKS = """\
net = nn.Linear(200, 200)
opt = t.optim.SGD(net.parameters(), 1e-6)
masks = t.rand(12, 200)
masks[9] = 0
for mask in DataLoader(masks, batch_size=4):
    error = (net(mask + 1) - mask).abs()
    {line}
    update(term.mean())
"""


def test_a_term_over_an_empty_mask_becomes_zero_and_its_long_divisor_gets_a_name(tmp_path):
    line = "term = error.sum(dim=1) / (mask * mask).sum(dim=1)"
    fix = report_for(tmp_path, MASKS.format(line=line)).fixes[0]
    assert fix.verified and fix.loss < 3 and fix.loss_change == fix.gradient_change == 0
    assert fix.place.line == (START + MASKS).splitlines().index("    {line}") + 1
    assert (
        "    divisor = (mask * mask).sum(dim=1)\n"
        '    term = error.sum(dim=1) / divisor.masked_fill(divisor == 0, float("inf"))\n'
    ) in healed_source(tmp_path, fix)


@pytest.mark.parametrize(
    "line",
    [
        "term = error.mean(dim=1) / (mask * mask).sum(dim=1) if len(mask) else None",
        "term = net(error).mean(dim=1) / (mask * mask).sum(dim=1)",
    ],
)
def test_a_divisor_stays_in_its_line_where_moving_it_could_change_what_runs(line, tmp_path):
    fix = report_for(tmp_path, MASKS.format(line=line)).fixes[0]
    assert "divisor" not in healed_source(tmp_path, fix)


BLANK_SLICE = """\
def size_of(z):
    return (z * z + z * z).sqrt()
def first(z):
    return z / z.std(1, keepdim=True)
def second(z):
    return z / size_of(z)
def third(z):
    return z / z.abs().amax(1, keepdim=True)
def fourth(z):
    return z / z.abs().mean(1, keepdim=True)
net = nn.Linear(4, 4, bias=False)
opt = t.optim.SGD(net.parameters(), 1e-6)
slices = 1e-4 * t.rand(4, 4)
slices[2] = 0
for x in DataLoader(slices):
    update((fourth(third(second(1e-4 * net(first(x))))) * x).sum())
"""


def test_a_long_row_of_births_is_guarded_without_a_guard_that_a_later_one_makes_needless(tmp_path):
    fix = report_for(tmp_path, BLANK_SLICE).fixes[0]
    assert fix.verified and fix.loss_change == fix.gradient_change == 0
    source = healed_source(tmp_path, fix)
    assert "return z / size_of(z)\n" in source and "(z * z + z * z).clamp(min=" in source


WINDOWS = """\
class Windows(t.utils.data.Dataset):
    def __len__(self):
        return 12
    def __getitem__(self, index):
        return {{"file": f"meter_{{{file}}}.npy", {more} "past": t.rand(3) * (index not in {blank})}}
net = nn.Linear(3, 3)
opt = t.optim.SGD(net.parameters(), 1e-6)
for batch in DataLoader(Windows(), batch_size=4):
    update(net(batch["past"] / batch["past"].sum(1, keepdim=True)).mean())
"""


@pytest.mark.parametrize(
    ("file", "more", "blank", "expected"),
    [
        ("index // 4", '"day": index % 4, "label": index,', [6], "meter_1.npy (day 2)"),
        ("index % 4", "", [6], "6 (a part of meter_2.npy)"),
        ("index", '"day": index % 4,', [6], "meter_6.npy"),
        ("index // 2", '"day": index % 2,', [6, 7], "meter_3.npy"),
    ],
)
def test_a_file_is_to_be_left_out_only_if_the_item_is_all_of_it(file, more, blank, expected, tmp_path):
    report = report_for(tmp_path, textwrap.dedent(WINDOWS.format(file=file, more=more, blank=blank)))
    assert [item for fix in report.fixes for item in fix.items] == [expected]
