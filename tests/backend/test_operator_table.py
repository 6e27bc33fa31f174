import pytest
import torch

from whynan.backend import operators
from whynan.backend.operators import traits_of, written_tensors

aten = torch.ops.aten
FLAGS = ("is_view", "is_pointwise", "is_random", "is_foreach", "is_empty", "has_side_effects", "returns_workspace")


@pytest.mark.parametrize(
    ("op", "name", "flags"),
    [
        (aten.div_.Tensor, "div", {"is_pointwise"}),
        (aten._foreach_div_.List, "div", {"is_pointwise", "is_foreach"}),
        (aten._foreach_norm.Scalar, "norm", {"is_foreach"}),
        (aten._softmax.default, "softmax", set()),
        (aten.t.default, "t", {"is_view"}),
        (aten.resize_.default, "resize", {"is_view"}),
        (aten.randn.default, "randn", {"is_random"}),
        (aten.new_empty.default, "new_empty", {"is_empty"}),
        (aten.from_file.default, "from_file", {"has_side_effects"}),
        (aten._ctc_loss.default, "ctc_loss", {"returns_workspace"}),
    ],
)
def test_traits(op, name, flags):
    traits = traits_of(op)

    assert (traits.name, {flag for flag in FLAGS if getattr(traits, flag)}) == (name, flags)


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_writes_its_statistics_only_in_training(training):
    statistics = [torch.zeros(1), torch.ones(1)]
    args = (torch.ones(2, 1), None, None, *statistics, training, 0.1, 1e-5)

    assert written_tensors(traits_of(aten.native_batch_norm.default), args, {}) == (statistics if training else [])


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_a_collective_writes_its_first_argument_and_is_never_run_again():
    traits = traits_of(torch.ops.c10d.allreduce_.default)

    assert (traits.is_collective, traits.has_side_effects, traits.written) == (True, True, {"tensors"})


@pytest.mark.parametrize("family", [name for name in vars(operators) if name.isupper() and name[0] != "_"])
def test_every_name_in_a_family_is_an_operator(family):
    names = set(getattr(operators, family)) - set(operators.MASK_PARAMETERS)
    names -= {"miopen_ctc_loss"} if torch.__version__ < "2.13" else set()

    assert {name for name in names if not (hasattr(aten, name) or hasattr(aten, f"_{name}"))} == set()
