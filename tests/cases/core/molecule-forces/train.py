"""Fit a pair potential to energies and forces."""

import torch
import torch.nn.functional as F
from potential import PairPotential
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

torch.manual_seed(0)


def make_molecule(atoms):
    positions = (1.2 * torch.randn(atoms, 3)).requires_grad_()
    energy = torch.exp(-torch.pdist(positions)).sum()
    (gradient,) = torch.autograd.grad(energy, positions)
    return positions.detach(), energy.detach(), -gradient


def collate(items):
    positions, energies, forces = zip(*items, strict=False)
    present = pad_sequence([torch.ones(len(p)) for p in positions], batch_first=True)
    return (
        pad_sequence(positions, batch_first=True),
        present,
        torch.stack(energies),
        pad_sequence(forces, batch_first=True),
    )


sizes = [5] * 13 + [6] * 14 + [7] * 6 + [9] * 11 + [10] * 12
loader = DataLoader([make_molecule(n) for n in sizes], batch_size=4, collate_fn=collate)
model = PairPotential()
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3, amsgrad=True)

for step, (positions, present, energy, forces) in enumerate(loader):
    predicted_energy, predicted_forces = model(positions, present)
    loss = 0.1 * F.mse_loss(predicted_energy, energy) + F.mse_loss(predicted_forces, forces)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
