import ast
import math
import random
import subprocess
import sys
import zipfile
from dataclasses import fields, is_dataclass, replace

import pytest
import torch
import torch.nn.functional as F
from markdown_it import MarkdownIt
from tape_recorder import edit_tape, incident, record, refusal, replayed, zero_by_zero

from whynan import records
from whynan.cli.main import main
from whynan.incident import store
from whynan.portable import reader, script, script_text
from whynan.portable.stored_trace import Target
from whynan.portable.views import map_views
from whynan.report import markdown, previews

THE_MATHS = "It is the maths, which fails anywhere"
REPORT = records.Report(
    step=9,
    phase="forward",
    cause="zero-division",
    summary="0 / 0",
    detail="`spread` is 0 in 6 of 6 places.",
    birth=records.Birth(
        file="model.py",
        line=17,
        source="    return (x - centre) / spread",
        column=11,
        end_column=32,
        module="sensitivity.0",
        module_type="Standardise",
        op="aten.div.Tensor",
        dtype="float32",
        device="cuda:0",
        operands={"self": "float32 [1, 3]", "other": "float32 [1, 1]"},
        node="DivBackward0",
        library=records.Place(file="functional.py", line=3),
    ),
    symptom=records.SymptomRecord(kind="loss", text="the loss is NaN", step=9),
    notes=("a note",),
    unseen=("a blind spot",),
    trail=(records.Stop(file="model.py", line=16, expression="flat.std(2)", seen="deviation of all zeros"),),
    samples=(records.Sample(position=0, dataset_index="nine"),),
    batch=records.Batch(
        size=1, fields=(records.BatchField(name="input", shape=(1, 3), dtype="float32", finite_range=(0, 1234.0)),)
    ),
    changes=("the shape changed",),
    fixes=(records.Fix(summary="add an epsilon", outcome="works", example="spread + 1e-6", remark="hides it"),),
    kernel=records.KernelEvidence(
        verdict="maths", reason="float64 fails too", experiments=(records.Experiment(name="float64", outcome="NaN"),)
    ),
    pattern=records.Pattern(words="sample 0 only", shape=(1, 3), bad=3),
    environment={"torch": "2.6.0", "device": "GeForce GTX 1650", "cuda": "12.4", "timm": "1.0.3"},
    packages=("timm",),
    precision=records.Precision(autocast=("float16",), weights=("float32",), loss_scale=1024.0),
)


@pytest.fixture
def folder(tmp_path):
    folder = incident(tmp_path / "out", zero_by_zero(), REPORT)
    for name in ("rerun.json", "report.html", "notes.txt"):
        store.write_file(folder, name, b"private")
    store.write_file(folder, "previews.json", previews.encode([]))
    return folder


def export(capsys, source, into, *options):
    assert main(["export", str(source), "-o", str(into), *options]) == 0
    made = {path.suffix: path for path in into.iterdir()}
    with zipfile.ZipFile(made[".zip"]) as packed:
        members = {name.split("/")[1]: packed.read(name) for name in packed.namelist()}
    return made, members, capsys.readouterr().out


def test_the_archive_replays_and_the_script_runs_on_its_own(folder, tmp_path, capsys):
    made, members, printed = export(capsys, folder, tmp_path / "to send")

    assert set(members) == {
        *("report.json", "manifest.json", "summary.md", "reproduce.py", "tape.json", "tape.safetensors"),
        *("previews.json", "report.html"),
    }
    assert "weights and training data" in printed
    summary = made[".md"].read_text(encoding="utf-8")
    assert f"`whynan replay {made['.zip'].name}`" in summary and f"`python {made['.py'].name}`" in summary
    assert members["summary.md"].decode() == summary
    assert replayed(capsys, made[".zip"])["reproduced"]
    assert "whynan" not in made[".py"].read_text()
    run = subprocess.run([sys.executable, made[".py"]], capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (1, f"{THE_MATHS}: it reproduces here.\ntensor([nan])\n")


def test_the_form_without_tensors_carries_no_values(folder, tmp_path, capsys):
    made, members, printed = export(capsys, folder, tmp_path / "to send", "--no-tensors")

    assert (set(made), set(members)) == ({".zip", ".md"}, {"report.json", "manifest.json", "summary.md"})
    assert b"1234" not in members["report.json"] + members["summary.md"]
    assert "holds no tensors" in printed and b"To replay: not possible" in members["summary.md"]
    assert store.read_report(store.locate(made[".zip"], tmp_path)).birth == REPORT.birth
    assert "no stored step" in refusal(capsys, "replay", made[".zip"])


def test_an_unfinished_incident_exports_its_report_only(folder, tmp_path, capsys):
    (folder / "manifest.json").unlink()
    _, members, printed = export(capsys, folder, tmp_path / "to send")
    assert set(members) == {"report.json", "manifest.json", "summary.md"}
    assert "unfinished" in printed


def test_a_value_that_arrived_bad_has_no_script(tmp_path, capsys):
    folder = incident(tmp_path / "out", replace(zero_by_zero(), birth=None, birth_operands=None))
    made, _, printed = export(capsys, folder, tmp_path / "to send")
    assert set(made) == {".zip", ".md"}
    assert "There is no script" in printed


def test_export_neither_seals_an_edit_nor_fails_with_a_traceback(folder, tmp_path, capsys):
    assert "cannot write" in refusal(capsys, "export", folder, "-o", folder / "report.json" / "below a file")
    (folder / "previews.json").write_bytes(b"changed")
    assert "edited" in refusal(capsys, "export", folder, "-o", tmp_path)


def script_of(tmp_path, tape):
    return script.build(reader.read(incident(tmp_path, tape)))


def run_script(text):
    """The script's variables, once it has failed its own assertion."""
    variables = {}
    with pytest.raises(AssertionError, match="not finite"):
        exec(text, variables)
    assert len(text.splitlines()) <= 14
    return variables


def noise(*shape, at=(), value=None, dtype=torch.float32):
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    if value is not None:
        tensor[at] = value
    return tensor.to(dtype)


def test_an_elementwise_operator_shrinks_to_the_element_that_failed(tmp_path):
    top, bottom = noise(8, 5, 7, at=(3, 2, 6), value=0), noise(5, 1, at=2, value=0)
    variables = run_script(script_of(tmp_path, record(lambda: top / bottom)).text)
    # Not x / 0, of which there are 55.
    assert (variables["operand"].tolist(), variables["other"].tolist()) == ([0], [0])


def test_a_matrix_product_shrinks_to_the_terms_that_overflow(tmp_path):
    left = noise(16, 16, at=(5, [3, 12]), value=200, dtype=torch.float16)
    right = noise(16, 9, at=([3, 12], 7), value=200, dtype=torch.float16)
    variables = run_script(script_of(tmp_path, record(lambda: left @ right)).text)
    assert (variables["operand"].tolist(), variables["mat2"].tolist()) == ([[200, 200]], [[200], [200]])


def test_a_convolution_shrinks_on_every_axis(tmp_path):
    image = noise(2, 4, 9, 9, at=(1, 2, 4, 4), value=1e30)
    weight, bias = noise(6, 4, 3, 3, at=(3, 2, 1, 1), value=1e30), noise(6)
    variables = run_script(script_of(tmp_path, record(lambda: F.conv2d(image, weight, bias, padding=1))).text)
    assert [variables[name].numel() for name in ("input_", "weight", "bias")] == [1, 1, 1]


def test_a_long_sum_keeps_just_enough_terms(tmp_path):
    terms = torch.full((3000,), 32.0, dtype=torch.float16)
    text = script_of(tmp_path, record(terms.sum)).text
    assert run_script(text)["operand"].numel() == 2048
    assert len(text) < 500


def test_shrinking_does_not_drift_to_a_nan_that_is_only_passed_on(tmp_path):
    scores = noise(6, 4, at=4, value=-math.inf)
    scores[0, 0] = math.nan
    tape = record(lambda: scores.softmax(1))
    tape = replace(tape, birth=replace(tape.birth, element=(4, 1)))
    assert run_script(script_of(tmp_path, tape).text)["operand"].tolist() == [[-math.inf]]


def test_shrinking_does_not_drift_to_a_shape_that_always_fails(tmp_path, capfd):
    values = noise(32, at=[7, 20], value=math.inf)
    operand = run_script(script_of(tmp_path, record(values.var)).text)["operand"]
    # The variance of one element is NaN too, whatever it is.
    assert (operand.numel(), bool(operand.isinf().any())) == (2, True)
    assert capfd.readouterr().err == ""


def test_an_in_place_operator_over_lists_shrinks_to_one_entry(tmp_path):
    weights = [tensor.requires_grad_() for tensor in (noise(3), noise(4, 5), noise(2))]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    weights[1].grad[2, 3] = 0
    optimizer = torch.optim.Adam(weights, eps=0, foreach=True)
    tape = record(lambda: (optimizer.step(), weights[1])[1])

    variables = run_script(script_of(tmp_path, tape).text)

    assert [[tensor.tolist() for tensor in variables[name]] for name in ("tensor1", "tensor2")] == [[[0]], [[0]]]


def test_a_norm_shrinks_along_with_the_shape_that_it_is_told(tmp_path):
    rows, weight = noise(5, 12, at=3, value=2), noise(12)
    tape = record(lambda: F.layer_norm(rows, (12,), weight, eps=0))
    assert run_script(script_of(tmp_path, tape).text)["input_"].tolist() == [[2, 2]]


def test_a_buffer_that_overflows_is_what_the_script_shows(tmp_path):
    rows, mean, variance = noise(6, 3, at=(2, 1), value=1e4), torch.zeros(3), torch.ones(3)
    rows, mean, variance = rows.half(), mean.half(), variance.half()
    tape = record(lambda: (F.batch_norm(rows, mean, variance, training=True), variance)[1])
    variables = run_script(script_of(tmp_path, tape).text)
    assert variables["result"] is variables["running_var"]
    assert variables["input_"].shape == (2, 1)


def test_an_operator_that_does_not_fail_here_keeps_its_operands_and_says_so(tmp_path):
    values = noise(20, 20)
    tape = record(lambda: values.exp() / 0)
    birth = Target(0, tape.ops[0].outputs[0], (1, 1))
    made = script_of(tmp_path, replace(tape, birth=birth, birth_operands=((values,), {})))

    variables = {}
    exec(made.text, variables)
    assert not made.fails_here
    assert "but not when this script was made" in made.text
    assert torch.equal(variables["operand"], values)


def from_a_card(tape):
    """As if it had been recorded on one, which this process may lack."""
    return map_views(tape, lambda view: replace(view, device=torch.device("cuda", 0)))


def stored_from_a_card(tmp_path, tape, change=lambda op: op):
    stored = reader.read(incident(tmp_path, tape))
    alone = from_a_card(stored.parts["operator"])
    return replace(stored, parts={"operator": replace(alone, ops=[change(alone.ops[0])])})


def test_a_fault_of_the_maths_on_a_card_needs_no_card(tmp_path):
    made = script.build(stored_from_a_card(tmp_path, zero_by_zero()), "maths")

    assert made.text.startswith(f"# {THE_MATHS}: aten.div.Tensor gives NaN") and "cuda" not in made.text
    run_script(made.text)


def test_a_fault_of_the_maths_in_a_cards_own_operator_is_shown_in_its_portable_form(tmp_path):
    rows, large = noise(4, 3), noise(3, at=1, value=3e38)
    tape = record(lambda: torch.native_batch_norm(rows, large, large, None, None, True, 0.1, 1e-5)[0])
    stored = stored_from_a_card(
        tmp_path, tape, lambda op: replace(op, function=torch.ops.aten.cudnn_batch_norm.default)
    )

    made = script.build(stored, "maths")

    assert made.heading.startswith(f"{THE_MATHS}: aten.native_batch_norm.default, in the portable form of aten.cudnn_")
    assert "cuda" not in made.text
    run_script(made.text)


@pytest.mark.parametrize(
    ("there", "opening"), [("kernel", "It is that machine's kernel"), ("unknown", "Maths or kernel is not")]
)
def test_a_fault_of_a_cards_kernel_keeps_its_device_layout_and_flags(tmp_path, capsys, monkeypatch, there, opening):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # The script sets it.
    image, weight = noise(1, 2, 4, 4).to(memory_format=torch.channels_last), noise(2, 2, 3, 3)
    tape = record(lambda: F.conv2d(image, weight) / 0)
    birth = Target(0, tape.ops[0].outputs[0], (0, 0, 0, 0))
    tape = replace(tape, birth=birth, birth_operands=((image, weight, *tape.ops[0].args[2:]), {}))

    made = script.build(stored_from_a_card(tmp_path, tape), there, {"cudnn_benchmark": "True"})
    exec(made.text, variables := {})

    assert made.text.startswith(f"# {opening}")
    assert capsys.readouterr().out.startswith(opening if there == "kernel" else "It does not reproduce here.")
    assert 'device = "cuda" if torch.cuda.is_available() else "cpu"' in made.text and torch.backends.cudnn.benchmark
    assert variables["input_"].stride() == image.stride() and torch.equal(variables["input_"].cpu(), image)


def test_no_text_of_a_stranger_becomes_code(tmp_path, capsys):
    attack = "x')\nprint('planted')#\"\"\"\\"
    matrix = torch.full((1, 1), math.inf)
    folder = incident(tmp_path / "out", record(lambda: matrix.div(math.inf, rounding_mode="floor")))
    edit_tape(folder, lambda tape: tape["parts"][-1]["steps"][0].update(label=attack))
    store.write_file(folder, "reproduce.py", attack.encode())
    assert b"planted" not in export(capsys, folder, tmp_path / "a")[1]["reproduce.py"]

    edit_tape(folder, lambda tape: tape["parts"][-1]["steps"][0]["kwargs"].update(rounding_mode=attack))
    assert "reproduce.py" not in export(capsys, folder, tmp_path / "b")[1]
    edit_tape(folder, lambda tape: tape["parts"][-1]["steps"][0]["kwargs"].update({attack: 1}))
    assert "do not fit" in refusal(capsys, "export", folder, "-o", tmp_path / "c")


def test_a_mode_that_the_kernel_ignores_stays_a_string(tmp_path):
    attack = "')\nprint('planted')#"
    call = script.FailingCall(torch.ops.aten.gelu.default, {"approximate": attack}, ("", ()), torch.device("cpu"))
    tree = ast.parse(script_text.source(call, "a heading"))
    assert attack in [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]


def test_the_summary_says_where_why_and_what_helps():
    text = markdown.render(REPORT)

    assert text.startswith("## whynan: step 9 went non-finite in the forward pass: 0 / 0\n")
    assert "`model.py:17` in `sensitivity.0` (`Standardise`)" in text
    assert "return (x - centre) / spread\n       ^^^^^^^^^^^^^^^^^^^^^\n" in text
    assert "\n`spread` is 0 in 6 of 6 places.\n" in text
    assert "- works: add an epsilon `spread + 1e-6` (hides it)" in text
    assert "###" not in markdown.render(records.Report())


def test_the_summary_opens_on_what_a_maintainer_would_ask():
    bullets = [line for line in markdown.render(REPORT).splitlines() if line.startswith("- ")]

    assert bullets[0].startswith("- Maths or kernel: the maths.")
    assert bullets[1:5] == [
        "- Machine: `GeForce GTX 1650`, torch `2.6.0`, CUDA `12.4`",
        "- Precision: autocast to `float16`, weights in `float32`, loss scale 1024",
        "- Operator: `aten.div.Tensor` in `float32` on `cuda:0`",
        "- Operands: `self: float32 [1, 3]`, `other: float32 [1, 1]`",
    ]
    assert "imported packages:\ntimm==1.0.3\n" in markdown.render(REPORT)
    for cause, answer in {"unknown": "not tested", "bad-input": "neither", "inf-arithmetic": "the maths"}.items():
        assert f"Maths or kernel: {answer}" in markdown.render(replace(REPORT, kernel=None, cause=cause))


def test_code_of_several_lines_can_be_pasted_from_the_summary():
    code = "def f(x):\n    return x\n\nf(1)"
    fix = records.Fix(summary="float32", outcome="works", effect="hides", example=code)
    tokens = MarkdownIt().parse(markdown.render(records.Report(fixes=(fix,))))
    assert [token.content for token in tokens if token.type == "fence"] == [code + "\n"]
    assert any("(hides the cause)" in token.content for token in tokens)


def with_every_string(value, make):
    if isinstance(value, str):
        return make()
    if isinstance(value, tuple):
        return tuple(with_every_string(item, make) for item in value)
    if isinstance(value, dict):
        return {make(): make() for _ in value}
    if is_dataclass(value):
        return replace(value, **{f.name: with_every_string(getattr(value, f.name), make) for f in fields(value)})
    return value


def structure(text):
    """The blocks of a document, and every inline token that is neither plain text nor code."""
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(text)
    inline = [child for token in tokens for child in token.children or ()]
    plain = " ".join(child.content for child in inline if child.type == "text")
    assert not any(lure in plain for lure in ("@someone", "://", "#12"))
    # A fix's code of several lines gets a fence of its own, inside its item.
    blocks = [token.type for token in tokens if not (token.type == "fence" and token.level)]
    return blocks, {child.type for child in inline} - {"text", "code_inline"}


def test_no_string_of_a_report_becomes_markup():
    pieces = [
        "`",
        "``",
        "```",
        "\n",
        "\n\n",
        "\r",
        " ",
        "    ",
        "\\",
        "*",
        "**b**",
        "_",
        "_i_",
        "~~s~~",
        "# ",
        "- ",
        "1. ",
    ]
    pieces += ["> ", "---", "|", "<b>", "<!--", "[a](b)", "![a](b)", "[a]: b", "&lt;", "@someone", "#12", "https://a.b"]
    chance = random.Random(0)
    expected = structure(markdown.render(with_every_string(REPORT, lambda: f"w{chance.random()}")))

    def hostile():
        words = [*chance.choices(pieces, k=chance.randint(1, 5)), f"w{chance.randrange(10**6)}"]
        return "".join(chance.sample(words, len(words)))

    for _ in range(300):
        assert structure(markdown.render(with_every_string(REPORT, hostile))) == expected
