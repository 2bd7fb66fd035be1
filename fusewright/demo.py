"""A fused GEMM + SwiGLU: checked against float64, and timed beside PyTorch where there is a GPU."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from fusewright.driver.fused import fuse
from fusewright.frontend.library import silu
from fusewright.runtime.loader import target_name

_BF16_ROUNDING = 2.0**-8


@fuse
def swiglu(x: Any, w: Any) -> Any:
    gate, up = (x @ w.T).chunk(2, dim=-1)
    return (silu(gate) * up).to(x.dtype)


def _in_pytorch(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    gate, up = (x @ w.T).chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def _microseconds(*runs: Callable[[], object]) -> list[float]:
    """Taken in turns, since a busy GPU's clock drifts."""

    def once(run: Callable[[], object], calls: int = 20) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls * 1e6

    rounds = [[once(run) for run in runs] for _ in range(11)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def demo() -> int:
    on_gpu = torch.cuda.is_available() and target_name(torch.device("cuda")) == "sm90"
    (m, n, k), device = ((8192, 4096, 1024), "cuda") if on_gpu else ((256, 1024, 512), "cpu")
    x = torch.randn(m, k, device=device).bfloat16()
    w = (torch.randn(n, k, device=device) / k**0.5).bfloat16()

    lowered = swiglu.lower(x, w, target="sm90")
    print(lowered.explain(), end="\n\n")
    start = time.perf_counter()
    lowered.compile()
    seconds = time.perf_counter() - start
    print(f"Compiled the SM90 kernel, or found it in the cache, in {seconds:.1f} s.")

    exact = _in_pytorch(x.double(), w.double())
    error = float((swiglu(x, w).double() - exact).norm() / exact.norm())
    where = (
        f"the kernel on {torch.cuda.get_device_name()}" if on_gpu else "the reference on the CPU"
    )
    verdict = "right" if error < _BF16_ROUNDING else "WRONG"
    print(f"Ran {where}: {verdict}, with a relative error of {error:.1e} against float64.")
    if on_gpu:
        ours, theirs = _microseconds(lambda: swiglu(x, w), lambda: _in_pytorch(x, w))
        print(
            f"Fusewright {ours:.0f} us, PyTorch {theirs:.0f} us: {theirs / ours:.2f} times as fast."
        )
    else:
        print("There is no Hopper GPU here, so the SM90 kernel was not run and nothing was timed.")
    return int(verdict != "right")
