"""Each symptom finds its own tensor in a replay, and judges a trial by it."""

import math
from types import SimpleNamespace

import torch

from whynan.backend.structures import Slot
from whynan.capture import symptoms


def replayed(values=None, optimizer=None, bad_gradient=None):
    return SimpleNamespace(values=values or {}, optimizer=optimizer, bad_gradient=lambda: bad_gradient)


def test_a_loss_is_found_by_its_slot():
    symptom, bad = symptoms.BadLoss(slot=Slot(3)), torch.tensor(math.inf)
    assert symptom.tensor_in(replayed({2: torch.tensor(1.0), 3: bad})) is bad
    assert not symptom.is_cured(replayed({3: bad}))
    assert symptom.is_cured(replayed({2: bad, 3: torch.tensor(1.0)}))


def test_a_gradient_is_the_alarms_own_if_that_is_bad_again_and_else_any_bad_one():
    weight, other = torch.nn.Parameter(torch.ones(2)), torch.tensor([math.nan])
    symptom = symptoms.BadGradient(parameter=weight)
    weight.grad = torch.tensor([1.0, math.nan])
    assert symptom.tensor_in(replayed(bad_gradient=other)) is weight.grad
    weight.grad = torch.ones(2)
    assert symptom.tensor_in(replayed(bad_gradient=other)) is other
    assert symptom.is_cured(replayed())


def test_a_buffers_old_infinity_does_not_keep_it_from_being_cured():
    table = {"best": torch.tensor([math.inf, math.inf])}
    symptom = symptoms.BadBuffer(buffer=(table, "best"), fresh=torch.tensor([False, True]))
    assert not symptom.is_cured(replayed())
    table["best"] = torch.tensor([math.inf, 1.0])
    assert symptom.is_cured(replayed())


def test_an_output_may_hold_an_infinity_but_no_nan():
    symptom = symptoms.BadOutput(slot=Slot(0))
    assert symptom.is_cured(replayed({0: torch.tensor([-math.inf, 0.0])}))
    assert not symptom.is_cured(replayed({0: torch.tensor([math.nan, 0.0])}))


def test_an_optimizers_state_is_found_by_its_key():
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer, weight.grad = torch.optim.Adam([weight]), torch.tensor([1.0, 1e30])
    optimizer.step()
    symptom = symptoms.BadOptimizerState(parameter=weight, key='["exp_avg_sq"]')
    assert symptom.tensor_in(replayed(optimizer=optimizer)) is optimizer.state[weight]["exp_avg_sq"]
    assert not symptom.is_cured(replayed(optimizer=optimizer))


def test_without_a_replay_a_weight_is_at_fault_unless_it_may_hold_a_mask():
    nan, inf = torch.tensor([math.nan]), torch.tensor([math.inf])
    assert symptoms.BadParameter(parameter=nan).stands_without_replay()
    assert symptoms.BadParameter(parameter=inf).stands_without_replay()
    assert not symptoms.BadParameter(parameter=-inf).stands_without_replay()
    assert not symptoms.Crash().stands_without_replay()
