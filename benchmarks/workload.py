"""One line of the scoreboard: a problem, our function for it, and the peers that also solve it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

import fusewright as fw
from benchmarks.programs import Program
from benchmarks.shapes import Case
from fusewright.conformance.quantization import values_of

Function = Callable[..., Any]

E4M3_ERROR, E2M1_ERROR = 0.03, 0.11
"""The relative error that rounding normal values to these types leaves."""


@dataclass(frozen=True)
class Peer:
    load: Callable[[], Function]
    """Raises ImportError if the peer is not installed."""
    oracle: Function | None = None
    """If it computes something else from the same tensors than we do."""
    warm: bool = True
    """Whether to call it in the parallel warm-up. False if it compiles nothing, or if it tunes
    itself at length, for which it needs the GPU alone."""
    tolerance: float | None = None
    """If it is known to be less accurate than the workload asks."""
    repacks: bool = False
    """Whether its first call on each set of inputs prepares them, and so must not be timed."""
    synchronises: bool = False
    """Whether it reads from the GPU, and so must be timed without a CUDA graph."""


@dataclass(frozen=True, eq=False)
class Workload:
    row: str
    label: str
    inputs: Callable[[str], Sequence[Any]]
    """Random arguments on a device, which may be "meta"."""
    ours: Any
    """A fused function, or for a whole model a `Peer` that compiles it."""
    oracle: Function
    """In float64."""
    peers: Mapping[str, Peer]
    tolerance: float = 2.0**-7
    """On the relative error of a whole result. Peers may round to bfloat16 more than once."""
    exceed_cache: bool = True
    view: Function = lambda result: result
    """What to compare of a result, such as the values that a quantised one stands for.
    It may be a tuple of tensors."""
    traffic: int | None = None
    """The bytes that must move, where those are the limit. A copy of as many is then a peer."""
    case: Case | Program | None = None
    """What the seed drew, in a drawn row."""
    row_axes: Mapping[int, int] = field(default_factory=dict)
    """By argument, the axis that runs along the result's rows. The oracle then works in slabs."""
    written: tuple[int, ...] = ()
    """The arguments that a call writes to. Each contender is checked on copies of its own."""
    is_right: Function | None = None
    """Where several results are right, this replaces the oracle. From a result and the arguments in
    float64 it tells which rows are right, and the error is the share of the others."""
    trains: bool = False
    """Whether `ours` is timed `with_gradients`, as the peers and the oracle then are."""

    @property
    def is_model(self) -> bool:
        return isinstance(self.ours, Peer)

    @property
    def lowers_ahead(self) -> bool:
        """Whether our kernels are known before the first call."""
        return not (self.trains or self.is_model)


def normal(device: str, *shape: int, scale: float = 1.0) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(std=scale)


def weight(device: str, *shape: int) -> torch.Tensor:
    """With K last, and scaled so that a product is as large as its other operand."""
    return normal(device, *shape, scale=shape[-1] ** -0.5)


def wide(x: Any) -> Any:
    """In fp32, as our arithmetic is, unless it is an oracle's float64."""
    return x if x.dtype == torch.float64 else x.float()


def in_fp8(y: torch.Tensor, block: int = 128, axes: int | tuple[int, ...] = -1) -> Any:
    """A peer's elements and scales. Each scale covers those `axes` of the rows' blocks."""
    blocks = y.unflatten(-1, (-1, block))
    scale = blocks.abs().amax(axes, keepdim=True).clamp(min=1e-10) / 448
    return (blocks * (1 / scale)).to(torch.float8_e4m3fn).flatten(-2), scale.squeeze(-1)


def dequantized(result: Any, fmt: fw.Format) -> Any:
    """Of ours, or of a peer's elements and scales."""
    data, scale = (result.data, result.scale) if isinstance(result, fw.Quantized) else result
    values = values_of(data, fmt.element).unflatten(-1, (scale.shape[-1], -1))
    return (values * scale.double()[..., None]).flatten(-2)


def inductor(fn: Function) -> Peer:
    def load() -> Function:
        torch.compiler.reset()
        return torch.compile(fn, dynamic=False)

    return Peer(load)


def repacking(prepare: Function, run: Function) -> Peer:
    """A peer that keeps its own form of the inputs."""

    def load() -> Function:
        prepared = functools.cache(prepare)
        return lambda *args: run(*prepared(*args))

    return Peer(load, warm=False, repacks=True)


def with_gradients(fn: Function) -> Function:
    """From a cotangent and the arguments to the result and the gradient of each float."""

    def run(cotangent: torch.Tensor, *args: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given = [x.detach().requires_grad_(x.is_floating_point()) for x in args]
        result = fn(*given)
        leaves = [x for x in given if x.requires_grad]
        return result.detach(), *torch.autograd.grad(result, leaves, cotangent)

    return run
