"""Inputs and schedules that many cases share. No size is a multiple of a tile."""

import torch

from fusewright.conformance.case import Data, M

N, K = 328, 200

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32

X = Data((M, K))
W = Data((N, K), scale=K**-0.5)
WHOLE_X = Data((M, K), whole=True)
WHOLE_W = Data((N, K), whole=True)

COOPERATIVE = {"tile": (128, 256), "pingpong": False, "cluster": (2, 1)}
PINGPONG = {"tile": (128, 128), "pingpong": True, "cluster": (1, 2)}
BOTH = {"cooperative": COOPERATIVE, "pingpong": PINGPONG}

MANY_TILES = (20_000, 130)
"""Enough rows for each block to take several tiles."""
