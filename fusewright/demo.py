"""A fused GEMM + SwiGLU: checked against float64, and timed beside PyTorch where there is a GPU."""

from __future__ import annotations

import statistics
import time
from typing import Any

import torch

from fusewright.driver.fused import fuse
from fusewright.frontend.library import silu
from fusewright.runtime.loader import target_name
from fusewright.runtime.timing import race, sets_to_exceed_cache

_BF16_ROUNDING = 2.0**-8
_TOKENS = 1, 40, 129, 513, 1025, 4096
"""Most of these are one row past a tile or a wave of a GEMM with fixed tiles."""


@fuse
def swiglu(x: Any, w: Any) -> Any:
    gate, up = (x @ w.T).chunk(2, dim=-1)
    return (silu(gate) * up).to(x.dtype)


def _in_pytorch(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    gate, up = (x @ w.T).chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def _error(x: torch.Tensor, w: torch.Tensor) -> float:
    exact = _in_pytorch(x.double(), w.double())
    return float((swiglu(x, w).double() - exact).norm() / exact.norm())


def _timed(x: torch.Tensor, w: torch.Tensor) -> str:
    """In CUDA graphs, on enough copies of the weights that none stays in the L2."""
    calls = [(x, w.clone()) for _ in range(sets_to_exceed_cache(w.nbytes))]
    times = race({"ours": swiglu, "theirs": _in_pytorch}, calls, rounds=11)
    ours, theirs = map(statistics.median, times.values())
    return (
        f"{len(x):5} tokens: Fusewright {ours:5.1f} us, PyTorch {theirs:5.1f} us, "
        f"{theirs / ours:.2f} times as fast"
    )


def demo() -> int:
    on_gpu = torch.cuda.is_available() and target_name(torch.device("cuda")) == "sm90"
    (m, n, k), device = ((_TOKENS[-1], 8192, 2048), "cuda") if on_gpu else ((256, 1024, 512), "cpu")
    x = torch.randn(m, k, device=device).bfloat16()
    w = (torch.randn(n, k, device=device) / k**0.5).bfloat16()

    lowered = swiglu.lower(x, w, target="sm90")
    print(lowered.explain(), end="\n\n")
    start = time.perf_counter()
    lowered.compile()
    seconds = time.perf_counter() - start
    print(f"Compiled the SM90 kernel, or found it in the cache, in {seconds:.1f} s.")

    batches = [x[:tokens] for tokens in _TOKENS if tokens <= m]
    error = max(_error(batch, w) for batch in batches)
    where = (
        f"the kernel on {torch.cuda.get_device_name()}" if on_gpu else "the reference on the CPU"
    )
    verdict = "right" if error < _BF16_ROUNDING else "WRONG"
    print(f"Ran {where}: {verdict}, with a relative error of {error:.1e} against float64.")
    if on_gpu:
        print(*(_timed(batch, w) for batch in batches), sep="\n")
    else:
        print("There is no Hopper GPU here, so the SM90 kernel was not run and nothing was timed.")
    return 0 if verdict == "right" else 1
