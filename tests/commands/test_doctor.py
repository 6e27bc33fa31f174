import json
import sys
from pathlib import Path

import pytest
import torch

from whynan.backend import environment
from whynan.cli.main import main
from whynan.commands.doctor.doctor import check_device
from whynan.commands.doctor.doctor_cases import cases
from whynan.commands.doctor.doctor_fit import judge_fit

sys.path.insert(0, str(Path(__file__).parents[1] / "kernels"))
from planting import overridden, spoiled_convolution

CPU = torch.device("cpu")


def outcomes(family, count=2):
    chosen = [case for case in cases() if case.family == family][:count]
    return {(checkup.dtype, checkup.outcome) for checkup in check_device(CPU, chosen) if checkup.outcome != "ok"}


def test_a_healthy_machine_passes(capsys):
    state = torch.get_rng_state()

    assert main(["doctor", "--device", "cpu", "--json"]) == 0

    result = json.loads(capsys.readouterr().out)
    passed = {(check["family"], check["dtype"]) for check in result["checks"] if check["outcome"] == "ok"}
    assert result["ok"]
    assert result["environment"]["torch"] == torch.__version__
    for family in ("convolution", "matmul", "norm", "attention", "interpolation"):
        assert {(family, "float32"), (family, "float16"), (family, "bfloat16")} <= passed
    assert torch.equal(state, torch.get_rng_state())


def test_catches_a_convolution_that_is_faulty_for_some_shapes_in_float16(capsys):
    with spoiled_convolution(lambda x, weight: x.dtype == torch.float16 and weight.shape[0] == weight.shape[1]):
        assert main(["doctor", "--device", "cpu"]) == 1

    printed = capsys.readouterr().out
    assert "convolution in float16 (2-d, 8 to 8 channels, kernel 3)" in printed
    assert "8 to 16 channels" not in printed
    assert "in bfloat16" not in printed
    assert "This machine has a fault" in printed


def test_catches_a_kernel_that_is_slightly_wrong_in_every_dtype():
    with overridden("mm", lambda a, b: 1.02 * torch.bmm(a[None], b[None])[0]):
        assert outcomes("matmul") == {("float16", "wrong"), ("float32", "wrong"), ("float64", "wrong")}


def test_catches_a_kernel_that_is_faulty_only_in_backward():
    with overridden("upsample_bilinear2d_backward", lambda grad, _, shape, *rest: grad.new_full(shape, torch.inf)):
        assert {outcome for _, outcome in outcomes("interpolation")} == {"non-finite"}


@pytest.mark.parametrize(
    ("message", "outcome"), [("CUDNN_STATUS_INTERNAL_ERROR", "error"), ("not implemented for 'Half'", "unsupported")]
)
def test_a_kernel_that_raises_is_told_from_one_that_is_missing(message, outcome):
    def fail(x, weight):
        if x.dtype == torch.float16:
            raise RuntimeError(message)

    with spoiled_convolution(fail):
        assert outcomes("convolution") == {("float16", outcome)}


def test_checks_that_find_no_time_are_skipped_not_passed():
    assert {checkup.outcome for checkup in check_device(CPU, seconds=0)} == {"skipped"}


@pytest.mark.parametrize(
    ("build", "driver", "card", "built_for", "expected"),
    [
        ("12.4", "12.6", "8.0", "sm_70 sm_80 sm_90", ["ok", "ok"]),
        ("12.4", "12.4", "8.9", "sm_86 sm_90", ["ok", "ok"]),
        ("12.8", "12.10", "12.0", "sm_100 sm_120", ["ok", "ok"]),
        ("12.4", "12.2", "8.0", "sm_80", ["note", "ok"]),
        ("12.1", "11.8", "8.0", "sm_80", ["problem", "ok"]),
        ("10.2", "10.1", "7.5", "sm_75", ["problem", "ok"]),
        ("12.4", "12.8", "12.0", "sm_80 sm_90", ["ok", "problem"]),
        ("12.8", "12.8", "6.1", "sm_75 sm_80 compute_80", ["ok", "problem"]),
        ("12.4", "12.8", "8.0", "sm_86", ["ok", "problem"]),
        ("12.4", "12.8", "12.0", "sm_90 compute_90", ["ok", "note"]),
        ("12.4", "12.2", "9.0", "sm_80 compute_80", ["note", "problem"]),
        ("12.8", "12.8", "10.3", "sm_100a compute_100a", ["ok", "problem"]),
        ("12.4", "12.4", None, None, ["ok", "note"]),
        ("12.4", None, None, None, ["note"]),
        ("none", "12.4", None, None, ["note"]),
        ("none", None, None, None, ["ok"]),
    ],
)
def test_judges_whether_driver_build_and_card_fit(build, driver, card, built_for, expected):
    facts = {"cuda": build, "driver_cuda": driver, "device_capability": card, "built_for": built_for}

    assert [fit.status for fit in judge_fit({key: value for key, value in facts.items() if value})] == expected


def saved(path, facts, encoding="utf-8"):
    path.write_text(json.dumps({"environment": facts}), encoding)
    return str(path)


def test_compares_a_saved_check_with_an_incident(tmp_path, capsys):
    mine = saved(tmp_path / "mine.json", {"torch": "2.6.0", "python": "3.11"}, "utf-16")
    saved(tmp_path / "report.json", {"torch": "2.7.1", "python": "3.11", "cudnn": "\x1b[2J90100"})

    assert main(["doctor", "--compare", mine, str(tmp_path)]) == 0

    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:] if line]
    assert rows == [["torch", "2.6.0", "2.7.1"], ["cudnn", "(absent)", "?[2J90100"]]


def test_compares_one_environment_with_this_machine(tmp_path, capsys):
    theirs = saved(tmp_path / "theirs.json", environment.collect() | {"torch": "1.0"})

    assert main(["doctor", "--json", "--device", "cpu", "--compare", theirs]) == 0

    differences = json.loads(capsys.readouterr().out)["differences"]
    assert differences == [{"key": "torch", "first": "1.0", "second": torch.__version__}]


@pytest.mark.parametrize("names_the_driver", [True, False], ids=["saved check", "incident"])
def test_a_machine_with_an_unused_driver_agrees_with_itself(tmp_path, capsys, monkeypatch, names_the_driver):
    monkeypatch.setattr(environment, "collect", lambda: {"cuda": "none"})
    monkeypatch.setattr(environment, "driver", lambda: {"driver": "550.54"})
    mine = saved(tmp_path / "mine.json", environment.collect() | (environment.driver() if names_the_driver else {}))

    assert main(["doctor", "--device", "cpu", "--compare", mine]) == 0
    assert "The environments agree" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "is not a file"),
        (b'{"environment": {"to', "not valid JSON"),
        (b"\xff\xff\xff", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", '"environment"'),
        (b'{"environment": {"torch": 2}}', '"environment"'),
    ],
    ids=["missing", "truncated", "binary", "deep", "list", "number"],
)
def test_a_bad_environment_file_is_refused(tmp_path, capsys, content, message):
    if content is not None:
        (tmp_path / "report.json").write_bytes(content)

    assert main(["doctor", "--compare", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("arguments", ["--device gpu", "--device cuda:99", "--device meta", "--compare a b c"])
def test_bad_options_are_refused(arguments, capsys):
    assert main(["doctor", *arguments.split()]) == 2
    assert arguments.split()[0] in capsys.readouterr().err
