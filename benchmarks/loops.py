"""Whole programs, which do more between their steps than fetch a batch. Each gives its model and one turn of work."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn

# A turn is given what to call with each loss or output, for the tools that need it.
Turn = Callable[[Callable[[Tensor], None]], None]
Program = tuple[nn.Module, Turn]


def _net(*widths: int) -> nn.Sequential:
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def _descend(optimizer: torch.optim.Optimizer, loss: Tensor, look: Callable[[Tensor], None]) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    look(loss)


def actor_critic() -> Program:
    """32 steps in a toy environment with a Gaussian policy, advantages in a loop, and then two updates."""
    agent = nn.ModuleDict({"actor": _net(8, 64, 64, 2), "critic": _net(8, 64, 64, 1)})
    optimizer, mixing = torch.optim.Adam(agent.parameters(), 1e-5), torch.randn(2, 8)
    seen, moves, gains = torch.zeros(32, 4, 8), torch.zeros(32, 4, 2), torch.zeros(33, 4, 1)

    def turn(look: Callable[[Tensor], None]) -> None:
        state = torch.randn(4, 8)
        with torch.no_grad():
            for time in range(32):
                seen[time], moves[time] = state, torch.distributions.Normal(agent["actor"](state), 1.0).sample()
                gains[time] = -state.square().mean(1, keepdim=True) - agent["critic"](state)
                state = (0.9 * state + 0.1 * moves[time] @ mixing).clamp(-3, 3)
            for time in reversed(range(32)):
                gains[time] += 0.9 * gains[time + 1]
        for half in (slice(0, 16), slice(16, 32)):
            odds = torch.distributions.Normal(agent["actor"](seen[half]), 1.0).log_prob(moves[half])
            _descend(optimizer, (agent["critic"](seen[half]).square() - odds * gains[half].tanh()).mean(), look)

    return agent, turn


def q_learning() -> Program:
    """A replay buffer of 25 MiB, a target network, and its moving average."""
    online, buffer = _net(32, 128, 128, 4), torch.randn(100_000, 65)
    target, optimizer = copy.deepcopy(online), torch.optim.Adam(online.parameters(), 1e-5)

    def turn(look: Callable[[Tensor], None]) -> None:
        buffer[int(torch.randint(len(buffer), ()))] = torch.randn(65)
        before, reward, after = buffer[torch.randint(len(buffer), (128,))].split([32, 1, 32], 1)
        with torch.no_grad():
            wanted = reward + 0.5 * target(after).amax(1, keepdim=True)
        _descend(optimizer, nn.functional.smooth_l1_loss(online(before)[:, :1], wanted), look)
        for slow, fast in zip(target.parameters(), online.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.005)

    return online, turn


def metrics() -> Program:
    """Each sample is cropped by itself, and each layer's gradient norm and each class's accuracy are logged."""
    model, pictures, classes = _net(256, *[128] * 8, 10), torch.rand(256, 20, 20), torch.randint(10, (256,))
    optimizer, log = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9), {}

    def turn(look: Callable[[Tensor], None]) -> None:
        chosen = torch.randint(256, (32,))
        crops = [pictures[i].roll(i % 3, 0)[2:18, 2:18].flatten() + 0.1 * torch.randn(256) for i in chosen.tolist()]
        scores = model(torch.stack(crops))
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(scores, classes[chosen])).backward()
        log.update({name: weight.grad.norm().item() for name, weight in model.named_parameters()})
        optimizer.step()
        look(loss)
        log.update({k: ((scores.argmax(1) == k) & (classes[chosen] == k)).sum().item() for k in range(10)})

    return model, turn


def hand_written() -> Program:
    """RMSprop written out, over 80 tensors."""
    model, batch = _net(*[96] * 41), torch.randn(64, 96)
    averages = {weight: torch.ones_like(weight) for weight in model.parameters()}

    def turn(look: Callable[[Tensor], None]) -> None:
        (loss := (model(batch) - batch).abs().mean()).backward()
        with torch.no_grad():
            for weight, average in averages.items():
                average.lerp_(weight.grad * weight.grad, 1e-4)
                weight -= 1e-5 * weight.grad * (average + 1e-8).rsqrt()
                weight.grad = None
        look(loss)

    return model, turn


def decoding() -> Program:
    """Sampling with a penalty for repeats, from a model with a constant table of 8 MiB."""
    model = nn.Sequential(nn.EmbeddingBag(1000, 128), *_net(128, 256, 1000)).eval()
    model.register_buffer("table", torch.randn(2048, 1024))

    @torch.no_grad()
    def turn(look: Callable[[Tensor], None]) -> None:
        text = torch.zeros(2, 1, dtype=torch.long)
        for _ in range(16):
            scores = model(text)
            look(scores)
            scores = scores.scatter(1, text, scores.gather(1, text) - 1)
            text = torch.cat([text, scores.softmax(1).multinomial(1)], 1)
        text.tolist()

    return model, turn


def factorisation() -> Program:
    """Two sparse tables of 49 MiB, of which a step touches 1,024 rows each."""
    tables = nn.ModuleList(nn.Embedding(400_000, 32, sparse=True) for _ in range(2))
    optimizer = torch.optim.SparseAdam(tables.parameters(), 1e-3)

    def turn(look: Callable[[Tensor], None]) -> None:
        users, items = torch.randint(400_000, (2, 1024))
        _descend(optimizer, (tables[0](users) * tables[1](items)).sum(1).sigmoid().mean(), look)

    return tables, turn


class _Momentum(torch.optim.SGD):
    """whynan cannot know what a class of the script's own does, so it copies the weights before each of its steps."""


def own_optimizer() -> Program:
    """32 MiB of weights and as much state, under an optimizer that is not torch's own, in batches of 256."""
    model, inputs = _net(*[1024] * 9), torch.randn(256, 1024)
    optimizer = _Momentum(model.parameters(), 1e-3, momentum=0.9)
    return model, lambda look: _descend(optimizer, model(inputs).square().mean(), look)


_ALL = actor_critic, q_learning, metrics, hand_written, decoding, factorisation, own_optimizer
PROGRAMS = {each.__name__: each for each in _ALL}
