"""What a call costs on the host: the first one, a cached one and a warm one.

Run as a program, so that nothing is loaded yet. It prints JSON.
"""

from __future__ import annotations

import importlib.util
import inspect
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from unittest import mock

import torch

import fusewright as fw
from benchmarks import gemm
from benchmarks.workload import normal

_CALLS = 200
"""Few enough that the GPU's queue never fills and makes the host wait."""


def _seconds(action: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _warm_microseconds(call: Callable[[], object]) -> float:
    def many() -> None:
        for _ in range(_CALLS):
            call()

    return statistics.median(_seconds(many) for _ in range(21)) / _CALLS * 1e6


def measure() -> dict[str, float | None]:
    _, n, k = gemm.GATED[-1]
    x, other, w = normal("cuda", 128, k), normal("cuda", 4097, k), normal("cuda", n, k)
    figures: dict[str, float | None] = {}
    figures["cached_first_call_ms"] = 1e3 * _seconds(lambda: gemm.swiglu(x, w))
    figures["new_row_count_ms"] = 1e3 * _seconds(lambda: gemm.swiglu(other, w))
    figures["warm_call_us"] = _warm_microseconds(lambda: gemm.swiglu(x, w))
    figures["torch_mm_warm_call_us"] = _warm_microseconds(lambda: torch.mm(x, w.T))

    figures["uncached_first_call_s"] = None
    if importlib.util.find_spec("cutlass"):
        fresh = fw.fuse(inspect.unwrap(gemm.swiglu))
        with (
            tempfile.TemporaryDirectory() as empty,
            mock.patch.dict(os.environ, FUSEWRIGHT_CACHE=empty),
        ):
            figures["uncached_first_call_s"] = _seconds(lambda: fresh(x, w))
    return figures


if __name__ == "__main__":
    print(json.dumps(measure()))
