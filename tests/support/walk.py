"""Replaces the engine's two random choices by a walk over all their outcomes."""

import zlib
from functools import cache

import torch

from draftgate.verify import sampling, verdict


def logits_of(seed, size):
    """A model whose logits depend on the whole context."""

    @cache
    def logits(*context):
        generator = torch.Generator().manual_seed(zlib.crc32(bytes([seed, *context])))
        return torch.randn(size, generator=generator) * 1.5

    return lambda context: logits(*context)


class Walk:
    """Depth first: each run repeats the last one's choices, and changes the latest that it can."""

    def __init__(self):
        self.path, self.depth, self.chance = [], 0, 1.0  # each step is the outcomes still open

    def install(self, monkeypatch):
        for module, name in ((sampling, "draw"), (verdict, "draw"), (verdict, "toss")):
            monkeypatch.setattr(module, name, getattr(self, name))
        return self

    def choose(self, weights):
        if self.depth == len(self.path):
            self.path.append([index for index, weight in enumerate(weights) if weight > 1e-9])
        chosen = self.path[self.depth][0]
        self.depth, self.chance = self.depth + 1, self.chance * weights[chosen] / sum(weights)
        return chosen

    def draw(self, weights, uniforms):
        """The verdict draws from the rule's source and the lossless one, with one number."""
        return torch.full(weights.shape[:-1], self.choose(weights[0, 0].tolist()))

    def toss(self, chances, uniforms):
        stands = torch.zeros_like(chances, dtype=torch.bool)
        for slot, chance in enumerate(chances[0].tolist()):
            if not self.choose([1 - chance, chance]):
                uniforms[0, slot] = 1  # so that lossless verification is seen to reject it too
                break
            stands[0, slot] = True
        return stands

    def __iter__(self):
        while True:
            self.depth, self.chance = 0, 1.0
            yield
            while self.path and len(self.path[-1]) == 1:
                self.path.pop()
            if not self.path:
                return
            self.path[-1].pop(0)
