"""The installed torch's own module and optimizer samples: no change, no false alarm, and an exact replay."""

import contextlib
import itertools

import pytest
import torch
from harness import replay_exactness
from torch.utils._pytree import tree_leaves, tree_map_only

import whynan
from whynan.rehearsal.in_process import rehearsing

try:
    # Importing them freezes the flags of `torch.backends` for the whole process, unless this is in force.
    with torch.backends.__allow_nonbracketed_mutation(), torch.random.fork_rng(devices=[]):
        from torch.testing._internal.common_modules import module_db
        from torch.testing._internal.common_optimizers import optim_db
except ImportError as error:
    pytest.skip(f"torch's samples cannot be imported: {error}", allow_module_level=True)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
SAMPLES = 3


@pytest.fixture(autouse=True)
def _watcher_stays_silent(capsys):
    # Each replay would otherwise set up a rehearsal of its own, which takes longer than the replay.
    with rehearsing():
        yield
    assert "whynan:" not in capsys.readouterr().err


def spread(samples):
    return samples[:: max(1, len(samples) // SAMPLES)][:SAMPLES]


def floats_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]


def assert_unchanged_and_replayed(program):
    """`program` is given a function to call before each step, and returns its tensors."""
    exactness, results = [], []
    for context, before_step in (
        (contextlib.nullcontext(), lambda optimizer: None),
        (whynan.watch(incident=False, fix_seconds=0), lambda optimizer: exactness.append(replay_exactness(optimizer))),
    ):
        torch.manual_seed(0)
        with context:
            results.append((floats_in(program(before_step)), torch.get_rng_state()))
    torch.testing.assert_close(results[1], results[0], rtol=0, atol=0)
    assert set(exactness) == {"exact"}


@pytest.mark.parametrize("info", module_db, ids=lambda info: info.name)
def test_a_module_trains_unchanged_and_replays_exactly(info):
    def samples():
        torch.manual_seed(0)
        chosen = spread(info.module_inputs_func(info, "cpu", torch.float32, requires_grad=True, training=True))
        calls = [[(call.args, call.kwargs) for call in (one.constructor_input, one.forward_input)] for one in chosen]
        return tree_map_only(torch.Tensor, as_leaf, calls)

    def as_leaf(tensor):
        if not tensor.is_floating_point():
            return tensor
        # These samples take a fractional power or the logarithm of negative numbers, which is a true fault.
        values = tensor.nan_to_num(0.5).abs() if info.name.startswith(("nn.LPPool", "nn.KLDiv")) else tensor
        return values.detach().to(torch.float32, copy=True).requires_grad_(tensor.requires_grad)

    # A module may write to its inputs, so each run has its own.
    for pair in zip(samples(), samples(), strict=True):
        unused = list(pair)

        def program(before_step, unused=unused):
            (settings, named_settings), (args, kwargs) = unused.pop()
            module = info.module_cls(*settings, **named_settings)
            inputs = [tensor for tensor in floats_in((args, kwargs)) if tensor.requires_grad]
            gain = torch.ones((), requires_grad=True)
            optimizer = torch.optim.SGD([gain, *module.parameters(), *dict.fromkeys(inputs)], lr=1e-6)
            outputs = []
            for _ in range(2):
                optimizer.zero_grad()
                outputs += (latest := floats_in(module(*args, **kwargs)))
                sum((output * gain).sin().sum() for output in latest).backward()
                before_step(optimizer)
                optimizer.step()
            return outputs, inputs, module.state_dict()

        assert_unchanged_and_replayed(program)


@pytest.mark.parametrize("info", optim_db, ids=lambda info: info.name)
def test_an_optimizer_steps_unchanged_and_replays_exactly(info):
    ways = [{}, *({way: True} for way in info.supported_impls if way != "fused" or "cpu" in info.supports_fused_on)]
    ways = [way for way in ways if "differentiable" not in way]
    for sample, way in zip(info.optim_inputs_func(device="cpu"), itertools.cycle(ways)):
        # The fast implementations refuse some settings that are tensors.
        is_plain = not any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(sample.kwargs))
        settings = sample.kwargs | (way if is_plain else {})

        def program(before_step, settings=settings):
            model = torch.nn.Embedding(5, 4, sparse=info.only_supports_sparse_grads)
            optimizer = info.optim_cls(model.parameters(), **settings)
            rows, calls = torch.randint(5, (6,)), []

            def closure():
                optimizer.zero_grad()
                loss = model(rows).sin().square().mean()
                loss.backward()
                calls.append(loss.detach())
                if len(calls) <= 3:
                    before_step(optimizer)
                return loss

            for _ in range(3):
                if info.step_requires_closure:
                    optimizer.step(closure)
                else:
                    closure()
                    optimizer.step()
            return calls, model.state_dict(), optimizer.state_dict()

        assert_unchanged_and_replayed(program)
