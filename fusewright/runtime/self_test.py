"""A kernel's self-test: a small problem, and samples of its right results.

Running one needs no reference backend. Bundles store self-tests under these fields' names, so a
change here, even to the values that fill a region, needs a new version.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import torch

from fusewright.ir.dtypes import DTYPES, E8M0, RAW, DType
from fusewright.ir.errors import FusewrightError
from fusewright.torch_types import TO_TORCH

VERSION = 1

_PERIOD = 65521
"""The length of the pattern that fills memory. It is prime, so that rows of a matrix differ."""
_TOLERANCE = 0.01
_OUTLIER_SHARE = 0.005
"""The share of results that may miss the tolerance, as a rounding can go either way."""


@dataclass(frozen=True)
class Region:
    """One allocation, and what it holds before the kernel runs."""

    dtype: str
    length: int
    fill: Literal["any", "whole", "scales", "rising"]
    """Operands of a GEMM are "whole" and their "scales" powers of two, so that sums are exact."""
    step: int = 1

    def _pattern(self, dtype: DType, seed: int) -> torch.Tensor:
        # Not PyTorch's generator, whose numbers may change between releases.
        noise = torch.arange(_PERIOD, device="cpu") + seed * _PERIOD
        for _ in range(3):
            noise = (noise ^ noise >> 15) * 0x2C1B3C6D % 2**31
        noise = noise >> 8
        if self.fill == "scales":
            return (126 + noise % 3).byte() if dtype == E8M0 else 2.0 ** (noise % 3 - 1)
        if dtype.kind == "float":
            return noise % 5 - 2 if self.fill == "whole" else (noise % 4001 - 2000).double() / 1000
        return noise % 4 > 0 if dtype.kind == "bool" else (noise % 256).byte()

    def make(self, seed: int, device: torch.device) -> torch.Tensor:
        """Allocate and fill the region, as a tensor of raw integers."""
        dtype = DTYPES[self.dtype]
        raw = TO_TORCH[RAW[dtype.size]]
        if self.fill == "rising":
            return torch.arange(self.length, dtype=raw, device=device) * self.step
        pattern = self._pattern(dtype, seed)
        pattern = pattern if dtype.kind == "bits" else pattern.to(TO_TORCH[dtype]).view(raw)
        return pattern.to(device).repeat(self.length // _PERIOD + 1)


@dataclass(frozen=True)
class Sample:
    """What some elements of a region must hold afterwards, as raw integers."""

    name: str
    region: int
    offsets: Sequence[int]
    values: Sequence[int]

    def mismatch(self, memory: torch.Tensor, dtype: DType) -> str | None:
        got = memory[torch.tensor(self.offsets, device=memory.device)].cpu()
        want = torch.tensor(self.values, dtype=got.dtype, device="cpu")
        right = got == want
        if dtype.kind == "float":
            got, want = (x.view(TO_TORCH[dtype]).double() for x in (got, want))
            info, size = torch.finfo(TO_TORCH[dtype]), want.abs().nan_to_num(0, posinf=0)
            allowed = max(info.eps, _TOLERANCE) * size + _TOLERANCE * size.median() + info.tiny
            right |= ((got - want).abs() <= allowed) | (got.isnan() & want.isnan())
        wrong = (~right).nonzero()[:, 0]
        if len(wrong) <= _OUTLIER_SHARE * len(right):
            return None
        return (
            f"{len(wrong)} of {len(right)} checked elements of {self.name} are wrong, such as "
            f"{got[wrong[0]].item():g} for {want[wrong[0]].item():g}"
        )


@dataclass(frozen=True)
class SelfTest:
    kernel: str
    """The kernel's name in messages."""
    regions: Sequence[Region]
    """There are none for a variant that no call can launch, so its test launches nothing."""
    arguments: Sequence[Any]
    """The launch arguments before the SM count. An address is a region's number and an offset."""
    samples: Sequence[Sample] = ()

    def memory(self, device: torch.device) -> list[torch.Tensor]:
        return [region.make(seed, device) for seed, region in enumerate(self.regions)]

    def bound(self, memory: Sequence[torch.Tensor]) -> list[Any]:
        return [
            memory[given[0]].data_ptr() + given[1] if isinstance(given, Sequence) else given
            for given in self.arguments
        ]

    def mismatch(self, memory: Sequence[torch.Tensor]) -> str | None:
        """Describe the first wrong sample in memory that the kernel has run on, if there is one."""
        found = (
            sample.mismatch(memory[sample.region], DTYPES[self.regions[sample.region].dtype])
            for sample in self.samples
        )
        return next(filter(None, found), None)


@dataclass(frozen=True)
class _File:
    version: int
    probes: dict[str, SelfTest]


def write_self_tests(self_tests: Mapping[str, SelfTest]) -> bytes:
    return msgspec.json.encode(_File(VERSION, dict(self_tests)))


def _ready(self_test: SelfTest) -> Callable[[], SelfTest]:
    return lambda: self_test


def read_self_tests(text: bytes) -> dict[str, Callable[[], SelfTest]]:
    data = json.loads(text)
    if data["version"] != VERSION:
        raise FusewrightError(
            f"The bundle's self-tests have version {data['version']}, and this release reads "
            f"version {VERSION}. Upgrade Fusewright, or build the bundle with this one."
        )
    return {name: _ready(test) for name, test in msgspec.convert(data, _File).probes.items()}
