import numpy as np


class SumTree:
    def __init__(self, leaves):
        self.leaves = leaves
        self.nodes = np.zeros(2 * leaves, dtype=np.float32)

    def set(self, slot, value):
        node = slot + self.leaves
        change = np.float32(value) - self.nodes[node]
        while node:
            self.nodes[node] += change
            node //= 2

    def find(self, mass):
        node = 1
        while node < self.leaves:
            node *= 2
            if mass > self.nodes[node]:
                mass -= self.nodes[node]
                node += 1
        return node - self.leaves


class PrioritisedMemory:
    def __init__(self, capacity, width, rng):
        self.tree = SumTree(capacity)
        self.rows = np.zeros((capacity, width), dtype=np.float32)
        self.size, self.rng = 0, rng

    def add(self, row):
        self.rows[self.size] = row
        self.tree.set(self.size, 1e5)
        self.size += 1

    def sample(self, count, beta=0.5):
        total = self.tree.nodes[1]
        slots = np.array([self.tree.find(total * (i + self.rng.random()) / count) for i in range(count)])
        chance = self.tree.nodes[slots + self.tree.leaves] / total
        weights = np.power(self.size * chance, -beta)
        weights = weights / weights.max()
        return slots, self.rows[slots], weights

    def reprioritise(self, slots, errors):
        for slot, error in zip(slots, errors, strict=False):
            self.tree.set(slot, (abs(error) + 0.01) ** 0.6)
