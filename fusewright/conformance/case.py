"""A case: a fused function, its inputs, and the same maths in float64 PyTorch."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch.overrides import TorchFunctionMode

from fusewright.conformance.quantization import FP4, Quantization
from fusewright.driver.fused import Fused
from fusewright.driver.lowered import Lowered
from fusewright.driver.quantized import Quantized
from fusewright.driver.registry import backend_for
from fusewright.driver.traced import Options
from fusewright.ir.target import find_target
from fusewright.passes.candidates import SPLIT_PIN

Value: TypeAlias = Any
"""A traced tensor in a case's function, and a torch tensor in its oracle."""
Function: TypeAlias = Callable[..., Any]
Pinned: TypeAlias = Mapping[str, object]

M = "M"
"""An entry of a shape that takes each of the case's `sizes` in turn."""

MANY_ROWS = 20_000
"""Enough rows for each CTA of a GEMM to take several tiles."""

_ARITHMETIC_ERROR = 1e-5
"""The error that fp32 arithmetic may add, relative to the tensor's largest magnitude."""


@dataclass(frozen=True)
class Data:
    """A random tensor. The argument is `view` of it, and all of it is compared afterwards."""

    shape: tuple[int | str, ...]
    dtype: torch.dtype = torch.bfloat16
    scale: float = 1.0
    whole: bool = False
    """True for small whole numbers, so that sums are exact and no rounding can go either way."""
    view: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor
    plant: Mapping[Any, float] = field(default_factory=dict)
    fill: Callable[[list[int], torch.Generator], torch.Tensor] | None = None
    """Makes the values, where they are not to be normally distributed."""

    def _shape_at(self, size: int) -> list[int]:
        return [size if extent == M else int(extent) for extent in self.shape]

    def meta(self, size: int) -> torch.Tensor:
        if self.fill:  # Its values may have another shape.
            return self.make(size, torch.Generator()).to("meta")
        return torch.empty(self._shape_at(size), dtype=self.dtype, device="meta")

    def make(self, size: int, generator: torch.Generator) -> torch.Tensor:
        shape = self._shape_at(size)
        if self.fill:
            return self.fill(shape, generator).to(self.dtype)
        values = torch.randn(shape, generator=generator, device="cpu")
        values = (
            values > 0
            if self.dtype == torch.bool
            else (values.round() if self.whole else values) * self.scale
        )
        for index, value in self.plant.items():
            values[index] = value
        return values.to(self.dtype)


@dataclass(frozen=True)
class Case:
    name: str
    fn: Function
    expect: Function
    """The oracle. It gets float64 and int64 tensors, and makes the same writes as `fn`."""
    args: Sequence[Data | float | int]
    dtypes: Sequence[torch.dtype | None] = (torch.float32,)
    """The type of each result, or None for a quantised one."""
    kernels: int = 1
    sizes: Sequence[int] = (777, 1, 130)
    """The function is compiled for the first, and must run them all."""
    pinned: Pinned = field(default_factory=dict)
    dynamic: Mapping[str, Sequence[int]] = field(default_factory=dict)
    also: Sequence[Data | float | int] | None = None
    """The arguments in other layouts, for the same compiled function."""
    reassociate: bool = False
    pins_hopper: bool = True
    """False where Hopper takes another mainloop than the one that `pinned` is for."""

    def fused(self, backend: str | None = None, pinned: Pinned | None = None) -> Fused:
        options = Options(False, self.dynamic, backend, pinned or {}, reassociate=self.reassociate)
        return Fused(self.fn, options)

    def lower(self, target: str, backend: str | None = None) -> Lowered:
        """Only CuTe on Hopper is held to the count of kernels. Others need only be right."""
        name = backend_for(find_target(target), backend).name
        fused = self.fused(backend, self._pins_for(name, target))
        lowered = fused.lower(*self.examples(), target=target)
        if (name, target) == ("cute", "sm90"):
            count = len(lowered.kernels)
            assert count == self.kernels, f"expected {self.kernels}:\n{lowered.explain()}"
        return lowered

    def _pins_for(self, backend: str, target: str) -> Pinned:
        """A case pins a schedule of CuTe's for Hopper. Others take as much of it as they have."""
        if (backend, target) == ("cute", "sm90"):
            return self.pinned if self.pins_hopper else {}
        if backend == "cute":
            return sm100_pins(self.pinned)
        known = (SPLIT_PIN, "pingpong") if backend == "cutlass_cpp" else (SPLIT_PIN,)
        return {key: pin for key, pin in self.pinned.items() if key in known}

    def examples(self) -> list[Any]:
        """Meta tensors like the arguments at the first size, which is all that lowering needs."""
        bases = [a.meta(self.sizes[0]) if isinstance(a, Data) else a for a in self.args]
        return _views(self.args, bases)

    def bases(self, args: Sequence[Data | float | int], size: int) -> list[Any]:
        generator = torch.Generator().manual_seed(zlib.crc32(f"{self.name} {size}".encode()))
        return [arg.make(size, generator) if isinstance(arg, Data) else arg for arg in args]

    def check(self, op: Callable[..., Any], device: str) -> None:
        """Raise AssertionError unless `op` is right, and on a GPU gives the same bits twice."""
        for args in (self.args, *([self.also] if self.also else [])):
            for size in self.sizes:
                # The CPU has no persistent CTAs, so it gains nothing from so many rows.
                size = size // 32 if size == MANY_ROWS and device == "cpu" else size
                bases = self.bases(args, size)
                exact = _each(bases, lambda t: t.to(_exact_type(t), copy=True))
                expected = _outputs(self.expect(*_views(args, exact)))
                runs = []
                for _ in range(1 if device == "cpu" else 2):
                    given = _each(bases, lambda t: t.to(device, copy=True))
                    with poisoned():
                        results = _outputs(op(*_views(args, given)))
                    types = [getattr(result, "dtype", None) for result in results]
                    assert types == list(self.dtypes), f"the results are {types}"
                    runs.append([_on_cpu(value) for value in (*results, *given)])
                for number, (first, second, want) in enumerate(
                    zip(runs[0], runs[-1], (*expected, *exact), strict=True)
                ):
                    which = f"result {number}" if number < len(results) else "an argument"
                    where = f"at size {size}, {which}"
                    if isinstance(want, Quantization):
                        want.check(first[0], first[1], where)
                    elif first:
                        assert_close(first[0], want, where)
                    same = map(torch.equal, map(_bits, first), map(_bits, second))
                    assert all(same), f"{where} differs between two runs"


def sm100_pins(pinned: Pinned) -> dict[str, object]:
    """The nearest SM100 schedule: an M of 128 unless it is swap-AB, and clusters only along M."""
    pins: dict[str, Any] = {
        key: pin for key, pin in pinned.items() if key not in ("pingpong", "ctas_per_sm", "panels")
    }
    if "pingpong" in pinned or "tile" in pinned:
        pins.setdefault("swap_ab", "split_k" in pinned)
    if pins.get("cluster") == (1, 2) or pins.get("swap_ab"):
        pins["cluster"] = (1, 1)
    if "tile" in pins and pins.get("swap_ab"):
        rows, cols = pins["tile"]
        pins["tile"] = min(1 << (rows.bit_length() - 1), 128), 256 if cols == 256 else 128
    if "tile" in pins and not pins.get("swap_ab"):
        widest = 128 if pins.get("threaded") else 256
        pins["tile"] = 128, min(pins["tile"][1], widest)
    return pins


def _on_cpu(value: Any) -> list[torch.Tensor]:
    """The tensors of a value, copied to the CPU with their strides."""
    parts = [value.data, value.scale] if isinstance(value, Quantized) else [value]
    tensors = (t.view(torch.uint8) if t.dtype == FP4 else t for t in parts if torch.is_tensor(t))
    return [
        t if t.is_cpu else torch.empty_strided(t.shape, t.stride(), dtype=t.dtype).copy_(t)
        for t in tensors
    ]


def _exact_type(tensor: torch.Tensor) -> torch.dtype:
    if tensor.is_floating_point():
        return torch.float64
    return torch.bool if tensor.dtype == torch.bool else torch.int64


def _each(values: Sequence[Any], change: Callable[[torch.Tensor], torch.Tensor]) -> list[Any]:
    return [change(value) if isinstance(value, torch.Tensor) else value for value in values]


def _views(args: Sequence[Data | float | int], bases: Sequence[Any]) -> list[Any]:
    return [
        a.view(base) if isinstance(a, Data) else base for a, base in zip(args, bases, strict=True)
    ]


def _outputs(returned: Any) -> Sequence[Any]:
    return (
        () if returned is None else returned if isinstance(returned, tuple | list) else [returned]
    )


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


class poisoned(TorchFunctionMode):
    """Inside this, new results and workspaces start with all bits set: NaN, or -1."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.empty, torch.empty_strided):
            result.untyped_storage().fill_(0xFF)
        return result


def assert_close(actual: torch.Tensor, expected: torch.Tensor, what: str = "the result") -> None:
    """Floats may be off by one rounding to their type, plus the error of fp32. Integers may not."""
    assert actual.shape == expected.shape, f"{what} has shape {actual.shape}, not {expected.shape}"
    if actual.is_floating_point():
        info, got, want = torch.finfo(actual.dtype), actual.double(), expected.double()
        if torch.equal(got, want):  # As every argument is that the function only reads.
            return
        magnitude = want.abs().nan_to_num(0, posinf=0)
        largest = magnitude.max() if magnitude.numel() else 0
        allowed = info.eps / 2 * magnitude.clamp(min=info.tiny) + _ARITHMETIC_ERROR * largest
        right = ((got - want).abs() <= allowed) | (got == want) | (got.isnan() & want.isnan())
    else:
        got, want = actual.long(), expected.long()
        right = got == want
    if not right.all():
        at = tuple((~right).nonzero()[0].tolist())
        raise AssertionError(
            f"{what} is wrong in {int((~right).sum())} of {right.numel()} places, first at {at}: "
            f"{got[at].item()} for {want[at].item()}"
        )
