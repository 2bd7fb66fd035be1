"""The row `grouped`: both projections of Qwen3-30B-A3B's experts, with random routing."""

from __future__ import annotations

import itertools
from typing import Any

import torch

import fusewright as fw
from benchmarks.workload import Peer, Workload, normal, weight

EXPERTS, HIDDEN, FFN, CHOSEN, TOKENS = 128, 2048, 768, 8, 4096


@fw.fuse
def grouped(x: Any, w: Any, offsets: Any) -> Any:
    return fw.grouped_matmul(x, w.mT, offsets).to(x.dtype)


def exact(x: torch.Tensor, w: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    ranges = itertools.pairwise(offsets.tolist())
    return torch.cat([x[start:end] @ own.T for (start, end), own in zip(ranges, w, strict=True)])


def torch_grouped(x: torch.Tensor, w: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    return torch._grouped_mm(x, w.mT, offs=offsets[1:])


def _workload(name: str, n: int, k: int) -> Workload:
    def inputs(device: str) -> list[torch.Tensor]:
        routes = torch.rand(TOKENS, EXPERTS).topk(CHOSEN).indices.flatten()
        offsets = (routes + 1).bincount(minlength=EXPERTS + 1).cumsum(0).to(device, torch.int32)
        return [
            normal(device, len(routes), k),
            weight(device, EXPERTS, n, k),
            offsets,
        ]

    label = f"{name} {TOKENS * CHOSEN}x{n}x{k}"
    peers = {"torch._grouped_mm": Peer(lambda: torch_grouped, warm=False)}
    return Workload("grouped", label, inputs, grouped, exact, peers)


WORKLOADS = [_workload("gate and up", 2 * FFN, HIDDEN), _workload("down", HIDDEN, FFN)]
