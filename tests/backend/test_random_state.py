import random

import numpy
import pytest
import torch

from whynan.backend import random_marks
from whynan.backend.random_state import KeptRandomness, borrowed_state

OWN = torch.Generator()


@pytest.mark.parametrize(
    "draw", [random.random, numpy.random.rand, lambda: torch.rand(()), lambda: torch.rand((), generator=OWN)]
)
def test_a_draw_is_noticed_and_undone(draw):
    randomness = KeptRandomness.around([OWN])
    with randomness:
        pass
    assert not randomness.drawn

    with randomness:
        inside = draw()

    assert randomness.drawn
    assert draw() == inside


def test_a_borrowed_state_repeats_its_draws_and_is_given_back():
    recorded, expected, now = torch.get_rng_state(), torch.rand(()), torch.get_rng_state()

    with borrowed_state(recorded):
        assert torch.rand(()) == expected

    assert torch.get_rng_state().equal(now)


@pytest.mark.parametrize("bits", [numpy.random.MT19937, numpy.random.PCG64])
def test_a_mark_gives_the_state_that_the_generators_had_whatever_they_draw_later(bits):
    dice, earlier, marked = random.Random(0), numpy.random.get_bit_generator(), []
    draws = [random.random, lambda: random.gauss(0, 1), lambda: random.randbytes(999), lambda: random.seed(3)]
    draws += [numpy.random.randn, lambda: numpy.random.rand(333), lambda: numpy.random.seed(5)]
    numpy.random.set_bit_generator(bits(1))
    try:
        for _ in range(200):
            dice.choice(draws)()
            marked.append((random_marks.mark_all(), random.getstate(), numpy.random.get_state(legacy=False)))
    finally:
        numpy.random.set_bit_generator(earlier)
    for marks, of_python, of_numpy in marked:
        assert marks.python() == of_python
        numpy.testing.assert_equal(marks.numpy(), of_numpy)
