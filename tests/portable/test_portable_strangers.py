"""A stored step from a stranger is refused, or runs harmlessly."""

import json
import random
import sys

import pytest
import torch
import torch.nn.functional as F
from tape_recorder import edit_tape, incident, record, refusal, replayed, zero_by_zero

from whynan.backend.operators import traits_of
from whynan.backend.torch_compat import schema_of
from whynan.errors import UsageError
from whynan.incident import store
from whynan.portable import policy, reader, replay


@pytest.fixture
def folder(tmp_path):
    return incident(tmp_path / "out", zero_by_zero())


def first_step(tape):
    return tape["parts"][0]["steps"][0]


def first_view(tape):
    return first_step(tape)["args"][0]["tensor"]


@pytest.fixture(scope="module")
def every_op():
    # dir(torch.ops.aten) lists only the operators that have been used so far.
    schemas = [schema for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("aten::")]
    names = {f"{schema.name.replace('::', '.')}.{schema.overload_name or 'default'}" for schema in schemas}
    return [op for name in sorted(names) if (op := policy.find(name))]


def test_over_all_of_aten_only_tensor_computations_are_allowed(every_op):
    allowed = [op for op in every_op if policy.refusal(op) is None]
    names = {traits_of(op).exact_name for op in allowed}

    assert len(allowed) > 2000
    for op in allowed:
        schema = schema_of(op)
        assert "Tensor" in str(schema), op
        for argument in schema.arguments:
            assert not any(word in str(argument.type) for word in ("Storage", "Stream", "Any", "__torch__")), op
            assert not set(argument.name.split("_")) & {"file", "filename", "msg", "message", "ptr", "handle"}, op
    words = {word for name in names for word in name.split("_")}
    assert not words & {"file", "save", "load", "print", "warn", "seed", "set", "resize", "cache", "stream", "sparse"}
    assert not names & {"_backward", "backward", "_reshape_alias", "_unsafe_index", "as_strided", "item", "wait"}


def test_every_elementwise_and_core_computation_is_allowed(every_op):
    wanted = [op for op in every_op if {torch.Tag.pointwise, torch.Tag.core} & set(op.tags)]
    refused = {traits_of(op).exact_name for op in wanted if policy.refusal(op) not in (None, "makes no tensor")}

    assert len(wanted) > 400
    assert refused <= {"as_strided", "resize_"}


@pytest.mark.parametrize(
    "op",
    [
        "aten.from_file.default",
        "aten.save.default",
        "aten._print.default",
        "aten.manual_seed.default",
        "aten.set_.source_Tensor_storage_offset",
        "aten._reshape_alias.default",
        "prims.abs.default",
        "os.system",
    ],
)
def test_an_impure_operator_is_refused_before_anything_runs(folder, tmp_path, capsys, op):
    target = tmp_path / "made-by-the-tape"
    edit_tape(folder, lambda tape: first_step(tape).update(op=op, args=[str(target), True, 4]))

    assert op in refusal(capsys, "replay", folder)
    assert not target.exists()


@pytest.mark.parametrize("name", ["aten.add.__class__", "aten.__class__.__init__", "aten.add.op", "aten.add.Tensor.x"])
def test_a_name_reaches_nothing_but_operators(name):
    assert policy.find(name) is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offset": 1}, "outside storage"),
        ({"stride": [7, 1]}, "outside storage"),
        ({"dtype": "float64"}, "outside storage"),
        ({"offset": -1}, "negative or enormous"),
        ({"stride": [-6, 1]}, "negative or enormous"),
        ({"size": [2**40, 2**40], "stride": [0, 0]}, "negative or enormous"),
        ({"size": [2**20, 2**20], "stride": [0, 0]}, "of memory"),
        ({"stride": [1]}, "unusable axes"),
        ({"storage": 77}, "read before"),
        ({"dtype": "load"}, "not supported"),
        ({"device": "meta"}, "not supported"),
    ],
)
def test_every_view_is_checked(folder, capsys, change, message):
    edit_tape(folder, lambda tape: first_view(tape).update(change))
    assert message in refusal(capsys, "replay", folder)


def test_an_operator_may_not_make_more_than_the_limit_whatever_it_declares(folder, capsys):
    edit_tape(folder, lambda tape: first_step(tape).update(op="aten.ones.default", args=[[2**40]]))
    assert "aten.ones.default needs 4096 GiB" in refusal(capsys, "replay", folder)


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on the process needs Linux")
def test_a_size_that_depends_on_the_data_meets_the_cap_on_the_process(tmp_path, capsys):
    import resource

    counts = torch.tensor([0, 1])
    tape = record(lambda: torch.bincount(counts, minlength=3).log())
    folder = incident(tmp_path, tape)
    edit_tape(folder, lambda tape: first_step(tape)["args"].__setitem__(2, 300_000_000))
    before = resource.getrlimit(resource.RLIMIT_DATA)

    stopped = replayed(capsys, folder, "--max-memory", "0.01")["runs"][0]["stopped_at"]

    assert "allocate" in stopped["error"]
    assert resource.getrlimit(resource.RLIMIT_DATA) == before


def test_storages_count_against_the_limit_only_while_they_are_in_use(tmp_path, capsys):
    def chain():
        x = torch.zeros(2**16)
        for _ in range(20):
            x = x * 2
        return x.sum().log()

    folder = incident(tmp_path, record(chain))

    assert replayed(capsys, folder, "--max-memory", 2**-10)["reproduced"]
    assert "needs 512 KiB" in refusal(capsys, "replay", folder, "--max-memory", 2**-12)


def test_pooling_indices_may_not_point_outside(tmp_path, capsys):
    image = torch.randn(1, 1, 4, 4, requires_grad=True)
    tape = record(lambda: torch.autograd.grad(F.max_pool2d(image, 2).sum(), image)[0].log())
    folder = incident(tmp_path, tape)

    def enormous_indices(tape):
        steps = tape["parts"][0]["steps"]
        # The step that made the indices now makes them from nothing.
        steps[0].update(op="aten.full.default", args=[[1, 1, 2, 2], 16], outputs=steps[0]["outputs"][::-1])

    edit_tape(folder, enormous_indices)
    assert "indices point outside" in replayed(capsys, folder)["runs"][0]["stopped_at"]["error"]


@pytest.mark.parametrize("name", ["tape.json", "tape.safetensors"])
def test_damaged_files_are_refused(folder, tmp_path, capsys, name):
    path = folder / name
    whole = path.read_bytes()

    path.write_bytes(whole[:-9])
    assert "truncated" in refusal(capsys, "replay", folder)
    store.mark_complete(folder)
    assert "damaged" in refusal(capsys, "replay", folder)
    store.write_file(folder, name, whole)
    path.write_bytes(whole[:-1] + b"x")
    assert "edited" in refusal(capsys, "replay", folder)
    with path.open("r+b") as file:
        file.truncate(2**30 + 1)
    assert "too large" in refusal(capsys, "replay", folder)
    path.unlink()
    assert "missing" in refusal(capsys, "replay", folder)


def test_a_newer_unfinished_or_tapeless_incident_is_refused(folder, capsys):
    edit_tape(folder, lambda tape: tape.update(format=2, parts="of another shape"))
    assert "upgrade whynan" in refusal(capsys, "replay", folder)
    (folder / "manifest.json").unlink()
    assert "unfinished" in refusal(capsys, "replay", folder)
    (folder / "tape.json").unlink()
    store.mark_complete(folder)
    assert "no stored step" in refusal(capsys, "replay", folder)


ODD_VALUES = [None, True, -1, 0, 1, 3, 2**31, 2**63, 10**30, 0.5, "NaN", "", "aten.mul.Tensor", "int8", [], [0], {}]
ODD_VALUES += [[[[[[[1]]]]]], [2**40, 2**40], {"tensor": 1}, {"device": "cpu:99"}, {"dtype": []}, {"complex": "x"}]


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def outcome_of(folder):
    try:
        return replay.replay(reader.read(folder), memory_limit=2**24).outcome.reproduced
    except UsageError as error:
        assert str(error).isprintable()
        return "refused"


def test_fuzzed_tapes_are_refused_or_run(folder):
    chance = random.Random(0)
    original = (folder / "tape.json").read_bytes()
    outcomes = set()
    for _ in range(400):
        document = json.loads(original)
        for _ in range(chance.choice([1, 1, 2])):
            node, key = chance.choice(list(places(document)))
            if chance.random() < 0.15:
                del node[key]
            else:
                node[key] = json.loads(json.dumps(chance.choice(ODD_VALUES)))
        store.write_file(folder, "tape.json", json.dumps(document).encode())
        outcomes.add(outcome_of(folder))
    assert outcomes == {True, False, "refused"}


def test_fuzzed_tensor_files_are_refused_or_run(folder):
    chance = random.Random(0)
    original = (folder / "tape.safetensors").read_bytes()
    outcomes = set()
    for _ in range(100):
        data = bytearray(original)
        data[chance.randrange(len(data))] = chance.randrange(256)
        store.write_file(folder, "tape.safetensors", bytes(data))
        outcomes.add(outcome_of(folder))
    assert {True, "refused"} <= outcomes
