"""The tiles of an attention kernel. Each sees all keys at once, so its softmax is not online."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

import torch

from fusewright.backends.reference.gemm import FIRST_K, GemmTile, gemm_tiles
from fusewright.backends.reference.ops import held_as
from fusewright.ir.kernels import Attention, Dot, Scores, Statistic, Value

_QUERIES = 1


class _AttentionTile(GemmTile):
    def _contracted(self, a: torch.Tensor, b: torch.Tensor, dim: int) -> torch.Tensor:
        a, b = (self.along(x.double(), [dim]).movedim(dim, 0) for x in (a, b))
        return torch.einsum("k...,k...->...", a, b).unsqueeze(dim).float()

    def dot(self, node: Dot, values: Mapping[Value, torch.Tensor]) -> torch.Tensor:
        assert isinstance(node, Attention)
        ((a, b, _),), key = node.products, self.flat[FIRST_K]
        counts = (values[node.first] <= key) & (key < values[node.end])
        scores = values[a.body].where(counts, -math.inf)
        nothing = torch.full_like(scores.sum(FIRST_K, keepdim=True), -math.inf)
        top = torch.cat([scores, nothing], FIRST_K).amax(FIRST_K, keepdim=True)
        weights = (scores - top.where(top != -math.inf, 0)).exp()
        self.statistics = {"max": top, "sum": weights.sum(FIRST_K, keepdim=True)}
        used = values[b.body].where(counts.any(_QUERIES, keepdim=True), 0)
        return self._contracted(weights.to(held_as(b.dtype)), used, FIRST_K)

    def value(self, node: Value, operands: list[torch.Tensor]) -> torch.Tensor:
        if isinstance(node, Scores):
            return self._contracted(operands[0], operands[1], self.groups.index(node.binds))
        if isinstance(node, Statistic):
            return self.statistics[node.kind]
        return super().value(node, operands)


attention_tiles = functools.partial(gemm_tiles, kind=_AttentionTile)
