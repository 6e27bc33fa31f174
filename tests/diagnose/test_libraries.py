"""A birth inside a library shows the library's line, and leads back to the user's setting."""

import dataclasses
import sys

import pytest

from scripts import install, report_of, screen_of
from whynan.report import terminal

LIBRARY = """
    import torch

    class Config:
        def __init__(self, **options):
            vars(self).update(options)

    class Trainer:
        def __init__(self, model, config):
            self.model, self.config = model, config

        def train(self, x):
            optimizer = torch.optim.SGD(self.model.parameters(), self.config.rate)
            scores = self.model(x)
            if self.config.whiten:
                spread = (scores - scores).abs().sum()
                scores = scores / spread
            scores.sum().backward()
            optimizer.step()

    def learn_from(play, model):
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for day in range(4):
            rewards = play(day)
            advantages = torch.tensor(rewards - rewards.mean())
            (model(torch.ones(2, 2)).sum(1) * advantages).sum().backward()
            optimizer.step()

    def attend(scores, hidden):
        return scores.masked_fill(hidden, float("-inf")).softmax(-1)
"""


@pytest.fixture(autouse=True)
def _library(tmp_path, monkeypatch):
    install(tmp_path, monkeypatch, "fitting", LIBRARY)
    monkeypatch.delitem(sys.modules, "fitting", raising=False)


def test_a_loss_outside_any_module(tmp_path):
    report = report_of(
        tmp_path,
        """
        import fitting
        config = fitting.Config(rate=0.1, whiten=True)
        trainer = fitting.Trainer(nn.Linear(2, 2), config)
        trainer.train(torch.ones(3, 2))
    """,
    )
    assert (report.birth.library.function, report.birth.library.expression) == ("Trainer.train", "scores / spread")
    assert report.detail == "`spread` is 0."
    (origin,) = [stop for stop in report.trail if stop.role == "origin"]
    assert origin.library.expression == "scores - scores"
    assert [stop.seen.split(",")[0] for stop in report.trail if stop.role == "setting"] == [
        "builds `trainer`",
        "sets `whiten=True`",
    ]
    assert screen_of(report).count("trainer.train(") == 1
    crowded = dataclasses.replace(report, detail="word " * 300)
    assert "inside fitting.py:16  scores / spread\n" in terminal.as_text(crowded)


def test_the_trail_leaves_the_library_for_the_line_that_built_the_mask(tmp_path):
    report = report_of(
        tmp_path,
        """
        import fitting
        weight = torch.ones(2, 3, requires_grad=True)
        optimizer = torch.optim.SGD([weight])
        padding = torch.arange(3) >= torch.tensor([[2], [0]])
        update(fitting.attend(weight, padding).sum(), optimizer)
    """,
    )
    assert report.cause == "inf-arithmetic"
    assert any(stop.source.startswith("padding =") for stop in report.trail)


def test_of_two_masks_the_one_that_comes_from_the_numpy_batch_is_named(tmp_path):
    report = report_of(
        tmp_path,
        """
        import numpy
        class Recommender(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.table, self.attention = torch.nn.Embedding(9, 4), torch.nn.MultiheadAttention(4, 1)
            def forward(self, items):
                x = self.table(torch.LongTensor(items)).transpose(0, 1)
                causal = ~torch.ones(3, 3, dtype=torch.bool).tril()
                padding = torch.BoolTensor(items == 0)
                return self.attention(x, x, x, attn_mask=causal, key_padding_mask=padding)[0]
        model = Recommender()
        optimizer = torch.optim.SGD(model.parameters())
        update(model(numpy.array([[1, 2, 3], [0, 1, 2]])).sum(), optimizer)
    """,
    )
    assert any("padding =" in stop.source and stop.role == "origin" for stop in report.trail)


@pytest.mark.filterwarnings("ignore")
def test_a_librarys_sum_of_infinities_in_numpy_is_traced_to_the_first_of_them(tmp_path):
    body = """
        import fitting
        def play(day):
            return numpy.log(numpy.array([1.0, abs(day - 2)]))
        fitting.learn_from(play, nn.Linear(2, 2))
    """
    report = report_of(tmp_path, body)
    assert (report.birth.function, report.cause) == ("play", "domain")
