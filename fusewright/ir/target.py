"""The GPUs that we compile for."""

from __future__ import annotations

from dataclasses import dataclass

from fusewright.ir.errors import FusewrightError


@dataclass(frozen=True)
class Target:
    name: str
    arch: str
    sm_count: int
    """Of the usual card, for the cost model. Kernels get the real count at launch."""
    shared_memory: int
    """Bytes that one CTA may use."""
    converts_fp4: bool = False
    has_fp8: bool = True
    """Whether it converts and multiplies 8-bit floats."""
    proven: bool = False
    """Whether our kernels have run on such a GPU. If not, each is checked at its first use."""


TARGETS = {
    target.name: target
    for target in (
        Target("sm80", "sm_80", 108, 166_912, has_fp8=False),
        Target("sm86", "sm_86", 84, 101_376, has_fp8=False),
        Target("sm89", "sm_89", 128, 101_376),
        Target("sm90", "sm_90a", 132, 232_448, proven=True),
        Target("sm100", "sm_100a", 148, 232_448, converts_fp4=True),
        Target("sm103", "sm_103a", 148, 232_448, converts_fp4=True),
        Target("sm120", "sm_120a", 170, 101_376, converts_fp4=True),
        Target("sm121", "sm_121a", 48, 101_376, converts_fp4=True),
    )
}


def find_target(name: str) -> Target:
    if name not in TARGETS:
        raise FusewrightError(f"There is no target {name!r}. Choose one of {', '.join(TARGETS)}.")
    return TARGETS[name]
