"""A ragged batch from a stream, whose items cannot be fetched again."""

import pytest
from harness import reports_in, run_whynan, write_script

STREAM = """\
import collections, torch
Slice = collections.namedtuple("Slice", "kspace fname")
class Scans(torch.utils.data.IterableDataset):
    def __iter__(self):
        for number in range(12):
            if number == {broken}:
                raise ValueError("a header of the wrong size")
            yield Slice(torch.ones({{4: 5, 7: 6}}.get(number, 3)), f"scan_{{number}}.h5")
for batch in torch.utils.data.DataLoader(Scans(), batch_size=3, num_workers={workers}):
    pass
"""


@pytest.mark.parametrize("workers", [0, 1])
def test_the_items_are_those_of_the_batch_that_failed_first(workers, tmp_path):
    write_script(tmp_path, STREAM.format(broken=None, workers=workers))
    assert run_whynan("train.py", cwd=tmp_path).returncode == 3
    (report,) = reports_in(tmp_path)
    assert [(sample["position"], sample["name"]) for sample in report["samples"]] == [(1, "scan_4.h5")]
    assert report["detail"] == "`batch.kspace` cannot be stacked: item 1 has shape [5], while item 0 has shape [3]."


def test_with_no_usual_shape_both_items_are_named_and_neither_is_blamed(tmp_path):
    script = STREAM.format(broken=None, workers=1).replace("range(12)", "(3, 4)")
    write_script(tmp_path, script)
    run_whynan("train.py", cwd=tmp_path)
    (report,) = reports_in(tmp_path)
    assert report["samples"] == []
    assert "item 1 (`scan_4.h5`) has shape [5], while item 0 (`scan_3.h5`) has shape [3]" in report["detail"]


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_of_the_stream_itself_is_not_put_down_to_the_items_before_it(workers, tmp_path):
    write_script(tmp_path, STREAM.format(broken=5, workers=workers))
    done = run_whynan("train.py", cwd=tmp_path)
    assert (done.returncode, reports_in(tmp_path)) == (1, []) and "a header of the wrong size" in done.stderr


TWO_LOADERS = """\
import torch
def loader(odd):
    return torch.utils.data.DataLoader([torch.ones(2 + (at == odd)) for at in range(9)], 3)
net = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(net.parameters(), 0.01)
def validate():
    for batch in loader({in_validation}):
        with torch.no_grad():
            net(batch)
for batch in loader({in_training}):
    net(batch).sum().backward(), optimizer.step()
    with torch.set_grad_enabled({gradients}):
        validate()
"""


@pytest.mark.parametrize(
    ("in_training", "in_validation", "gradients", "stage"),
    [(4, None, False, "training"), (None, 1, False, "evaluation"), (None, 4, True, "evaluation")],
)
def test_the_stage_is_that_of_the_loader_which_failed(in_training, in_validation, gradients, stage, tmp_path):
    source = TWO_LOADERS.format(in_training=in_training, in_validation=in_validation, gradients=gradients)
    run_whynan(write_script(tmp_path, source), cwd=tmp_path)
    assert [report["stage"] for report in reports_in(tmp_path)] == [stage]
