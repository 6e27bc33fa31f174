"""The measured size of an update."""

import pytest
import torch

from whynan.capture.moves import Moves

WEIGHTS = {
    "scalar": lambda: torch.tensor(2.0),
    "large": lambda: torch.full((300, 70), 2.0),
    "float16": lambda: torch.full((5,), 2.0).half(),
    "channels-last": lambda: torch.full((8, 6, 5, 5), 2.0).to(memory_format=torch.channels_last),
    "end of a larger tensor": lambda: torch.cat([torch.full((900,), 9.0), torch.full((900,), 2.0)])[900:],
    "every other element": lambda: torch.tensor([2.0, 9.0]).repeat(900)[::2],
}


@pytest.mark.parametrize("kind", WEIGHTS)
def test_each_parameter_gets_its_own_move_and_weight(kind):
    first, frozen, last = map(torch.nn.Parameter, (WEIGHTS[kind](), torch.ones(3), torch.full((40,), -(2.0**20))))
    first.grad, last.grad = torch.full_like(first, 0.5), torch.full_like(last, -4.0)
    optimizer, moves = torch.optim.SGD([first, frozen, last], 1.0), Moves()

    moves.begin(optimizer, step=0, number=0, is_notable=True, copies={})
    optimizer.step()
    moves.finish(optimizer, was_made=True)

    (move,) = moves.in_order()
    assert (move.positions, move.sizes.tolist()) == ((0, 2), [[0.5, 4.0], [2.0, 2.0**20]])
