import math
import shutil
import warnings
from dataclasses import replace
from importlib import metadata

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from tape_recorder import edit_tape, incident, record, refusal, replayed, zero_by_zero
from torch import nn

from whynan.backend import environment
from whynan.cli.main import main
from whynan.portable import reader
from whynan.portable.stored_trace import Summary, Target
from whynan.portable.views import map_views
from whynan.records import KernelEvidence, Report


def exactly_reproduced(outcome):
    (run,) = outcome["runs"]
    assert (run["stopped_at"], run["first_disagreement"]) == (None, None)
    return outcome["reproduced"] and outcome["scope"] == "step"


def test_a_moved_incident_reproduces(tmp_path, capsys):
    moved = shutil.move(incident(tmp_path / "out", zero_by_zero()), tmp_path / "ailleurs déjà")

    assert exactly_reproduced(replayed(capsys, moved))
    assert main(["replay", str(moved)]) == 0
    text = capsys.readouterr().out
    assert text.startswith("whynan: it is the maths, which fails anywhere: the fault reproduces here\n")
    assert "aten.div.Tensor (model.py:4 net) gives NaN at [2, 0]" in text


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 5, batch_first=True)

    def forward(self, x):
        return self.lstm(x.flatten(1, 2))[0]


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, activation="gelu", batch_first=True)

    def forward(self, x):
        return self.layer(self.embed(x.flatten(1)[:, :5].abs().long()))


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(6, 6, dtype=torch.complex64))

    def forward(self, x):
        return torch.fft.ifft2(torch.fft.fft2(x).mH @ self.weight).conj().imag


def convolutional():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Dropout(0.3)
    upward = nn.Upsample(scale_factor=2, mode="bilinear"), nn.GroupNorm(2, 4)
    return nn.Sequential(*layers, *upward).to(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("build", "autocast", "optimizer_options"),
    [
        (convolutional, False, {"foreach": True}),
        (convolutional, True, {"fused": True}),
        (Recurrent, False, {}),
        (Transformer, False, {}),
        (Spectral, False, {}),
    ],
)
def test_every_operator_of_a_training_step_repeats(tmp_path, capsys, build, autocast, optimizer_options):
    torch.manual_seed(0)
    model, batch = build(), torch.randn(2, 3, 6, 6)
    optimizer = torch.optim.AdamW(model.parameters(), **optimizer_options)

    def step():
        with torch.autocast("cpu", enabled=autocast):
            loss = model(batch).float().square().mean()
        loss.backward()
        optimizer.step()
        return (next(model.parameters()).detach().abs() * 0).log()

    assert exactly_reproduced(replayed(capsys, incident(tmp_path, record(step, birth_op="aten.log."))))


def test_writes_through_views_reach_their_base(tmp_path, capsys):
    def compute():
        grid = torch.ones(3, 4)
        grid.t()[1:, 2].zero_()
        torch.mul(grid[2], 2, out=grid[0])
        return 1 / grid[0]

    outcome = replayed(capsys, incident(tmp_path, record(compute)))

    assert exactly_reproduced(outcome)
    assert outcome["runs"][0]["birth"]["element"] == [1]


def test_a_result_lands_in_the_recorded_layout(tmp_path, capsys):
    x = torch.tensor([[1.0, 0.0, 2.0], [3.0, 4.0, 5.0]])
    tape = record(lambda: (x * 2).log())
    product = tape.ops[0].outputs[0]
    # As if the recording kernel had returned columns first.
    tape = map_views(tape, lambda view: replace(view, stride=(1, 2)) if view == product else view)

    assert exactly_reproduced(replayed(capsys, incident(tmp_path, replace(tape, birth_operands=None))))


def test_random_operators_draw_the_recorded_numbers_and_leave_the_generator_alone(tmp_path, capsys):
    own = torch.Generator().manual_seed(5)
    tape = record(lambda: (F.dropout(torch.ones(64), 0.5) * torch.randn(64, generator=own).abs()).log())
    folder = incident(tmp_path, tape)
    before = torch.manual_seed(99).get_state()

    assert exactly_reproduced(replayed(capsys, folder))
    assert torch.equal(torch.get_rng_state(), before)


def test_unusual_arguments_survive(tmp_path, capsys):
    x = torch.arange(4.0)

    def compute():
        y = (x.to(torch.complex64) * complex(2, -0.5)).real.div(2, rounding_mode="floor")
        y = y.masked_fill(x > 2, -math.inf).clone(memory_format=torch.contiguous_format)
        return y[torch.tensor([3, 0]), None] + torch.full((1,), math.nan, dtype=torch.float64, layout=torch.strided)

    assert exactly_reproduced(replayed(capsys, incident(tmp_path, record(compute))))


def test_a_value_that_arrived_bad_reproduces_its_symptom(tmp_path, capsys):
    batch = torch.tensor([1.0, math.nan])
    tape = replace(record(lambda: batch.exp().sum()), birth=None, birth_operands=None)
    assert exactly_reproduced(replayed(capsys, incident(tmp_path, tape)))

    untouched = replace(tape, ops=[], symptom=Target(-1, tape.ops[0].args[0], (1,)))
    assert exactly_reproduced(replayed(capsys, incident(tmp_path, untouched)))
    healthy_element = replace(untouched, symptom=replace(untouched.symptom, element=(0,)))
    assert not replayed(capsys, incident(tmp_path, healthy_element))["reproduced"]


@pytest.mark.parametrize(("garbage", "reproduced"), [(math.nan, True), (7.0, False)])
def test_uninitialised_memory_is_bad_only_if_it_was(tmp_path, capsys, garbage, reproduced):
    tape = record(lambda: torch.empty(3).fill_(math.nan).exp())
    empty, _, exp = tape.ops
    ops = [replace(empty, summaries=(Summary(garbage, garbage),)), exp]
    tape = replace(tape, ops=ops, birth=replace(tape.birth, after=0), symptom=replace(tape.symptom, after=1))

    outcome = replayed(capsys, incident(tmp_path, replace(tape, birth_operands=None)))

    assert outcome["reproduced"] is reproduced
    assert any("Uninitialised" in note for note in outcome["runs"][0]["notes"]) is reproduced


def test_garbage_that_is_moved_about_and_then_overwritten_is_no_disagreement(tmp_path, capsys):
    image = torch.arange(4.0).reshape(1, 1, 2, 2)
    tape = record(lambda: F.pad(image, (1, 1, 1, 1), mode="circular").log(), birth_op="aten.log.")
    assert tape.ops[0].function is torch.ops.aten.new_empty.default
    tape.ops[0] = replace(tape.ops[0], summaries=(Summary(math.nan, math.nan),))
    tape.ops[2] = replace(tape.ops[2], summaries=(Summary(0, 1e30),))

    assert exactly_reproduced(replayed(capsys, incident(tmp_path, tape)))


def faulty_convolution():
    """The tape of a machine whose convolution made NaN from harmless operands."""
    torch.manual_seed(0)
    image, weight = torch.randn(1, 2, 5, 5), torch.randn(3, 2, 3, 3)
    tape = record(lambda: F.conv2d(image * 2, weight).sum() / 0)
    scale, convolution, total, _ = tape.ops
    nan = (Summary(math.nan, math.nan),)
    return replace(
        tape,
        ops=[scale, replace(convolution, summaries=nan), replace(total, summaries=nan)],
        birth=Target(1, convolution.outputs[0], (0, 1, 2, 2)),
        symptom=Target(2, total.outputs[0], ()),
        birth_operands=((image * 2, weight, *convolution.args[2:]), {}),
    )


def test_a_fault_of_the_other_machine_names_the_operator_and_the_environments(tmp_path, capsys):
    report = Report(environment=environment.collect() | {"device": "GeForce GTX 1650\x1b[2J"})
    folder = incident(tmp_path, faulty_convolution(), report)

    outcome = replayed(capsys, folder)
    assert not outcome["reproduced"]
    assert (outcome["first_disagreement"]["op"], outcome["first_disagreement"]["recorded"]) == (
        "aten.convolution.default",
        "NaN",
    )
    assert [row["key"] for row in outcome["environment_differences"]] == ["device"]
    assert [(run["scope"], run["reproduced"]) for run in outcome["runs"]] == [("step", False), ("operator", False)]

    assert main(["replay", str(folder)]) == 1
    text = capsys.readouterr().out
    assert "does not reproduce" in text
    assert "first disagreement  aten.convolution.default (model.py:2 net), operator 2 of 3" in text
    assert "GeForce GTX 1650\\x1b[2J -> cpu" in text


def first_line(capsys, folder, *options):
    main(["replay", str(folder), *options])
    return capsys.readouterr().out.splitlines()[0].removeprefix("whynan: ")


def judged(verdict):
    return Report(kernel=KernelEvidence(verdict=verdict, reason="Its reason."))


@pytest.mark.parametrize(
    ("there", "blame"),
    [("kernel", "it is that machine's kernel: "), ("maths", ""), ("unknown", "")],
)
def test_the_kernel_is_blamed_only_if_the_run_found_it_faulty_and_it_is_finite_here(tmp_path, capsys, there, blame):
    folder = incident(tmp_path, faulty_convolution(), judged(there))

    assert first_line(capsys, folder) == f"{blame}the fault does not reproduce here"
    assert first_line(capsys, folder, "--dtype", "float64") == "the fault does not reproduce here in float64"


def test_a_fault_that_comes_back_on_a_faulty_kernel_is_not_called_maths(tmp_path, capsys):
    folder = incident(tmp_path, faulty_convolution(), judged("kernel"))

    def broken(image, weight, *_):
        return image.new_full((1, 3, 3, 3), 1.0 if image.dtype is torch.float64 else math.nan)

    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings(action="ignore"):
        library.impl("convolution", broken, "CPU")
        line = first_line(capsys, folder)

    assert line == "it is the kernel, and this machine's is faulty too: the fault reproduces here"


def test_the_maths_is_blamed_on_a_proof_or_on_a_second_kind_of_device(tmp_path, capsys):
    large = torch.full((4,), 1e30)
    tape = record(lambda: torch.linalg.vector_norm(large))  # The result fits, and the squares do not.
    on_a_card = map_views(replace(tape, birth_operands=None), lambda view: replace(view, device=torch.device("hpu", 0)))

    assert replayed(capsys, incident(tmp_path, tape, judged("maths")))["verdict"] == "unknown"
    assert replayed(capsys, incident(tmp_path, on_a_card, judged("maths")))["verdict"] == "maths"
    assert replayed(capsys, incident(tmp_path, zero_by_zero(), judged("kernel")))["verdict"] == "unknown"


def test_packages_that_differ_are_shown_even_when_it_reproduces(tmp_path, capsys):
    recorded = environment.collect() | {"pytest": pytest.__version__, "pluggy": "0.1", "torchgeo": "0.4.1"}
    folder = incident(tmp_path, zero_by_zero(), Report(environment=recorded))

    assert main(["replay", str(folder)]) == 0
    differences = capsys.readouterr().out.partition("(recorded -> here)\n")[2].splitlines()
    assert differences == [f"  pluggy  0.1 -> {metadata.version('pluggy')}", "  Only in the recording: torchgeo=0.4.1"]


def test_an_operator_with_no_portable_form_is_named(tmp_path, capsys):
    folder = incident(tmp_path, zero_by_zero())
    edit_tape(folder, lambda tape: tape["parts"][0]["steps"][0].update(op="aten._mps_convolution.default"))

    stopped = replayed(capsys, folder)["runs"][0]["stopped_at"]

    assert stopped["op"] == "aten._mps_convolution.default"
    assert stopped["error"] == "torch has no kernel of it for cpu, and whynan has no portable form of it"


def test_notes_for_backward_that_a_card_shapes_otherwise_are_made_here(tmp_path, capsys):
    x = torch.randn(5, requires_grad=True)
    tape = record(lambda: torch.autograd.grad(F.logsigmoid(x).sum(), x)[0].neg().log())
    buffer = tape.ops[0].outputs[1]
    # CUDA's kernel leaves it empty, and the CPU's backward needs it.
    tape = map_views(tape, lambda view: replace(view, size=(0,)) if view == buffer else view)

    assert exactly_reproduced(replayed(capsys, incident(tmp_path, tape)))


@pytest.mark.parametrize(
    ("dtype", "error", "noticed"),
    [
        (torch.float32, 1e-6, False),
        (torch.float32, 1e-2, True),
        (torch.float16, 1e-2, False),
        (torch.float16, 0.2, True),
    ],
)
def test_the_tolerance_follows_the_coarsest_dtype_upstream(tmp_path, capsys, dtype, error, noticed):
    x = torch.tensor([0.0, 3.0], dtype=dtype)
    tape = record(lambda: (x.float() * 2).log())
    tape.ops[-2] = replace(tape.ops[-2], summaries=(Summary(0.0, 6 * (1 + error)),))

    first = replayed(capsys, incident(tmp_path, tape))["first_disagreement"]

    assert (first and first["op"]) == ("aten.mul.Tensor" if noticed else None)


def test_another_dtype_can_cure_an_overflow_but_not_a_zero_division(tmp_path, capsys):
    x = torch.tensor([1.0, 300.0])
    overflow = incident(tmp_path, record(lambda: x.half().square().float().sum()))

    assert replayed(capsys, overflow)["reproduced"]
    cured = replayed(capsys, overflow, "--dtype", "float32")
    assert not cured["reproduced"]
    assert cured["runs"][0]["birth"]["value"] == 90000
    assert replayed(capsys, incident(tmp_path, zero_by_zero()), "--dtype", "float64")["reproduced"]


def test_bytes_read_as_two_types_cannot_change_dtype(tmp_path, capsys):
    x = torch.zeros(2)
    folder = incident(tmp_path, record(lambda: x / x.view(torch.int32)))
    assert "float32 and int32" in refusal(capsys, "replay", folder, "--dtype", "float64")


def test_a_tape_from_an_absent_card_runs_on_the_cpu_and_says_so(tmp_path, capsys):
    tape = map_views(zero_by_zero(), lambda view: replace(view, device=torch.device("hpu", 3)))
    folder = incident(tmp_path, replace(tape, birth_operands=None))

    outcome = replayed(capsys, folder)
    assert exactly_reproduced(outcome)
    assert outcome["runs"][0]["notes"] == ["This machine has no hpu:3, so cpu was used."]
    assert replayed(capsys, folder, "--device", "cpu")["runs"][0]["notes"] == []
    assert "no device cuda:99" in refusal(capsys, "replay", folder, "--device", "cuda:99")
    assert "not a device" in refusal(capsys, "replay", folder, "--device", "abacus")


@pytest.mark.parametrize("op", ["aten.operator_of_the_future.default", "aten.cudnn_batch_norm.default"])
def test_the_birth_is_still_tried_when_the_step_cannot_run_here(tmp_path, capsys, op):
    folder = incident(tmp_path, zero_by_zero())
    edit_tape(folder, lambda tape: tape["parts"][0]["steps"][0].update(op=op))

    outcome = replayed(capsys, folder)

    assert (outcome["reproduced"], outcome["scope"]) == (True, "operator")
    assert op in str(outcome)


def test_above_the_limit_only_what_the_birth_needs_is_kept(tmp_path, capsys):
    before, after = torch.zeros(4, 1000), torch.ones(4, 10_000)
    tape = record(lambda: before.sum(1).log() @ after)

    for limit, scope in [(10**6, "step"), (20_000, "birth"), (1000, "operator")]:
        folder = incident(tmp_path, tape, limit_bytes=limit)
        outcome = replayed(capsys, folder)
        assert (outcome["reproduced"], outcome["scope"]) == (True, scope)
        assert any("over the limit" in note for note in outcome["notes"]) is (scope != "step")
        assert sum(map(len, safetensors.torch.load_file(folder / "tape.safetensors").values())) <= limit
    assert "over the limit of 4 bytes" in refusal(capsys, "replay", incident(tmp_path, tape, limit_bytes=4))


def test_a_batch_cut_from_a_dataset_does_not_carry_the_dataset(tmp_path, capsys):
    dataset = torch.arange(-50_000.0, 50_000.0).reshape(-1, 10)
    folder = incident(tmp_path, record(lambda: dataset[4999:5001].reciprocal()))

    assert (folder / "tape.safetensors").stat().st_size < 1000
    assert exactly_reproduced(replayed(capsys, folder))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"kwargs": {"dtype": object()}}, "type object cannot be stored"),
        ({"function": torch.ops.aten.from_file.default}, "takes `filename`"),
        ({"function": torch.ops.prims.abs.default}, "not one of torch's own"),
    ],
)
def test_what_cannot_be_stored_is_left_out_with_its_reason(tmp_path, capsys, change, reason):
    tape = zero_by_zero()
    tape.ops[-1] = replace(tape.ops[-1], **change)
    folder = incident(tmp_path, tape)

    (left_out,) = reader.read(folder).left_out
    assert reason in left_out
    outcome = replayed(capsys, folder)
    assert (outcome["reproduced"], outcome["scope"]) == (True, "birth")
