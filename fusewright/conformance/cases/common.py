"""Inputs and schedules that many cases share. No size is a multiple of a tile."""

from typing import Any

import torch

from fusewright.conformance.case import MANY_ROWS, Case, Data, Function, M

N, K = 328, 200

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32

X = Data((M, K))
W = Data((N, K), scale=K**-0.5)
WHOLE_X = Data((M, K), whole=True)
WHOLE_W = Data((N, K), whole=True)

COOPERATIVE = {"tile": (128, 256), "pingpong": False, "cluster": (2, 1)}
PINGPONG = {"tile": (128, 128), "pingpong": True, "cluster": (1, 2)}
SWAPPED = {"tile": (32, 128), "swap_ab": True, "split_k": 2, "strip_rows": 16}
BOTH = {"cooperative": COOPERATIVE, "pingpong": PINGPONG}

MANY_TILES = (MANY_ROWS, 130)


def same(name: str, fn: Function, args: Any, count: int = 1, **options: Any) -> Case:
    """A case whose function reads the same in PyTorch."""
    return Case(name, fn, fn, args, options.pop("dtypes", [F32] * count), **options)
