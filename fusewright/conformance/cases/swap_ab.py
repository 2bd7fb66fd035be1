"""Other cases again on swap-AB tiles whose rows are fitted to M, with many tiles for each CTA."""

from dataclasses import replace
from typing import Any

from fusewright.conformance.case import MANY_ROWS, Case
from fusewright.conformance.cases import (
    blocks,
    epilogues,
    gating,
    groups,
    heads,
    mainloops,
    reductions,
    scaled,
    unaligned,
)
from fusewright.conformance.cases.common import SWAPPED

_CASES: dict[str, Case] = {
    case.name: case
    for module in (
        blocks,
        epilogues,
        gating,
        groups,
        heads,
        mainloops,
        reductions,
        scaled,
        unaligned,
    )
    for case in module.CASES
}
_SIZES = (MANY_ROWS, 3001, 137, 1)


def swapped(name: str, m: int, n: int, sizes: tuple[int, ...] = _SIZES, **pins: Any) -> Case:
    pinned = {**SWAPPED, "tile": (m, n), "cluster": (1, 1), "split_k": 1, **pins}
    title = name.removesuffix("-cooperative")
    return replace(_CASES[name], name=f"swap-{m}x{n}-{title}", pinned=pinned, sizes=sizes)


def thin(name: str, m: int, n: int, sizes: tuple[int, ...] = (3001, 37, 1), **pins: Any) -> Case:
    case = swapped(name, m, n, sizes, strip_rows=2, **pins)
    return replace(case, name=case.name.replace("swap", "thin", 1))


CASES = [
    swapped("any-row-count", 160, 256, (*_SIZES, 8900, 0), cluster=(1, 2)),
    swapped("any-row-count", 192, 192, cluster=(2, 1)),
    swapped("any-row-count", 32, 32, ctas_per_sm=2),
    swapped("every-load-cooperative", 128, 128, cluster=(2, 1)),
    swapped("any-row-count", 160, 128, cluster=(4, 1)),
    swapped("any-row-count", 128, 64, cluster=(1, 4)),
    swapped("in-place-cooperative", 64, 64),
    swapped("swiglu-concatenated-k-major-cooperative", 128, 256, cluster=(2, 1)),
    swapped("swiglu-interleaved-n-major-cooperative", 256, 128, cluster=(1, 2)),
    swapped("fp16-m-major-a-n-major-b", 128, 256, (MANY_ROWS, 776, 8), cluster=(1, 2)),
    swapped("dynamic-k", 64, 64, (3000, 0, 1, 130), split_k=4),
    swapped("batched-cooperative", 64, 128, (3001, 9)),
    swapped("sums-cooperative", 128, 128),
    swapped("gemm-to-fp8-1x128", 64, 256),
    swapped("qkv-halves", 64, 128),
    swapped("groupwise-128x256", 96, 256, cluster=(1, 2)),
    swapped("groupwise-by-column-of-b", 32, 64, split_k=2),
    swapped("groupwise-batch-of-square-blocks", 64, 64, (1000, 3001, 137)),
    swapped("grouped-cooperative", 128, 128, (MANY_ROWS, 777, 1, 0), cluster=(1, 2)),
    swapped("unaligned-4-bytes", 32, 128, threaded="ab"),
    thin("gemm-to-fp8-1x128", 16, 256),
    thin("gemm-then-centred-pairs", 32, 256, split_k=2),
    thin("fp8-swiglu-fp8", 32, 256),
    thin("qkv-halves", 64, 128),
    thin("qkv-pairs", 32, 128, split_k=3),
    thin("fp8-ranges-of-heads", 16, 128, split_k=2),
]
