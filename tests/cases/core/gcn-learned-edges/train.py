"""Node classification with learned edge strengths."""

import torch
import torch.nn.functional as F
from model import EdgeWeightedGCN

torch.manual_seed(0)
NODES, CLASSES = 60, 3

labels = torch.randint(CLASSES, (NODES,))
features = F.one_hot(labels, 8).float() + 0.8 * torch.randn(NODES, 8)
pairs = torch.randint(NODES, (2, 75))
edge_index = torch.cat([pairs, pairs.flip(0)], dim=1)
train_mask = torch.rand(NODES) < 0.7

model = EdgeWeightedGCN(8, 16, CLASSES, num_links=pairs.shape[1])
optimizer = torch.optim.Adam(model.parameters(), lr=0.03, weight_decay=5e-4)

for step in range(80):
    optimizer.zero_grad()
    logits = model(features, edge_index)
    loss = F.cross_entropy(logits[train_mask], labels[train_mask])
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
