"""The tape stays bounded, and a diagnosis that cannot keep every value still gets there."""

import gc
import weakref

import numpy
import pytest
import torch
from harness import current_watcher, diagnose
from torch import nn

import whynan
from whynan.replay import reproducer
from whynan.replay.tracer import Tracer


def entries_kept():
    watcher = current_watcher()
    return sum(len(tape.entries) for tape in (watcher.tapes.current, *watcher.tapes.earlier)) + len(watcher.tapes.older)


def test_a_long_evaluation_loop_keeps_a_bounded_tape():
    model, sizes = nn.Linear(2, 2), []
    with whynan.watch(incident=False), torch.no_grad():
        x = torch.rand(2, 2)
        for _ in range(4000):
            x = model(x).tanh()
            sizes.append(entries_kept())
    assert max(sizes[2000:]) <= 1.1 * max(sizes[:2000]) < 2000


@pytest.mark.parametrize("with_buffer", [False, True])
def test_a_loss_module_that_is_built_on_every_step_is_freed_with_its_batch(with_buffer):
    model, made = nn.Linear(2, 2), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with whynan.watch(incident=False):
        for _ in range(40):
            x, loss = (
                torch.from_numpy(numpy.ones((9000, 2), "f4")),
                nn.CrossEntropyLoss(torch.ones(2) if with_buffer else None),
            )
            loss(model(x), torch.zeros(9000, dtype=torch.long)).backward()
            optimizer.step()
            made.append((weakref.ref(loss), weakref.ref(x.untyped_storage())))
        gc.collect()
        assert [(module(), storage()) for module, storage in made[:25]] == [(None, None)] * 25


def deep_fault():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(12)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    x = torch.rand(64, 64)
    x[5] = 0
    early = model[:6](x)
    model[6:](early / early.norm(dim=1, keepdim=True)).mean().backward()
    optimizer.step()


def test_values_that_do_not_fit_are_made_again(monkeypatch):
    passes, tracer = [], reproducer.Reproducer._tracer

    def small_tracer(self, until, budget):
        passes.append(until)
        return tracer(self, until, 5 * 64 * 64 * 4)

    monkeypatch.setattr(reproducer.Reproducer, "_tracer", small_tracer)
    report = diagnose(deep_fault)
    assert len(passes) > 1
    assert (report.cause, report.birth.expression) == ("zero-division", "early / early.norm(dim=1, keepdim=True)")


@pytest.mark.parametrize(("failures", "cause"), [(1, "zero-division"), (2, "unknown")])
def test_running_out_of_memory_gives_less_detail_and_still_a_report(failures, cause, monkeypatch):
    left, close = [failures], Tracer._finish_op

    def failing(tracer, op, tensors):
        if left[0]:
            left[0] -= 1
            raise torch.OutOfMemoryError
        close(tracer, op, tensors)

    monkeypatch.setattr(Tracer, "_finish_op", failing)
    report = diagnose(deep_fault)
    assert report.cause == cause
    assert (cause == "unknown") == any("not enough memory" in line for line in report.unseen)
