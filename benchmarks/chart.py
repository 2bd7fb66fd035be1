"""The README's chart: for each row and each library, the geometric mean of its time over ours."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Mapping
from html import escape
from typing import Any

_TITLES = {
    "dense": "BF16 GEMM",
    "gated": "GEMM + SwiGLU",
    "unaligned": "Unaligned GEMM",
    "decode-gemm": "GEMM of few rows",
    "fp8": "Groupwise FP8 GEMM",
    "fp8-gated": "FP8 GEMM + SwiGLU to FP8",
    "grouped": "GEMM of 128 experts",
    "block": "Transformer block",
    "block-reassociated": "The same, reassociated",
    "qkv": "QKV + norms + RoPE",
    "plain-rows": "RMSNorm and softmax",
    "norm-fp8": "Add + RMSNorm to FP8",
    "norm-fp4": "RMSNorm to NVFP4",
    "masked-softmax": "Masked softmax",
    "decode-rows": "Norms of 32 rows",
}
_NOT_RIVALS = ("Fusewright", "our ", "copy", "cuBLAS, GEMM alone")
_WIDTH, _LINE, _TOP = 760, 19, 58
_PEER, _EVEN, _PER_DOUBLING = 200, 420, 130
"""Where peers' names start, where a ratio of 1 is, and the scale, in pixels."""


def _bars(results: Mapping[str, Any]) -> Iterator[tuple[str, str, float]]:
    for row, measured in results["rows"].items():
        ratios: dict[str, list[float]] = {}
        for workload in measured["workloads"]:
            for peer, entry in workload["peers"].items():
                if entry and not peer.startswith(_NOT_RIVALS):
                    ratios.setdefault(peer, []).append(entry["ratio"])
        for number, (peer, each) in enumerate(ratios.items()):
            yield "" if number else _TITLES[row], peer, statistics.geometric_mean(each)


def _text(x: float, y: float, words: str, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{more}>{escape(words)}</text>'


def chart(results: Mapping[str, Any]) -> str:
    bars = list(_bars(results))
    height = _TOP + _LINE * len(bars)
    title = f"How many times as fast Fusewright is, on an {results['card']}"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}"'
        ' font-family="sans-serif" font-size="13" fill="#222">',
        f'<rect width="{_WIDTH}" height="{height}" fill="#fff"/>',
        _text(10, 20, title, ' font-weight="bold"'),
    ]
    for tick in (1, 2, 4):
        x, colour = _EVEN + _PER_DOUBLING * math.log2(tick), "#222" if tick == 1 else "#ddd"
        parts.append(f'<path d="M{x:.0f} {_TOP - 16}V{height - 8}" stroke="{colour}"/>')
        parts.append(_text(x, _TOP - 20, str(tick), ' text-anchor="middle" fill="#666"'))
    for number, (work, peer, ratio) in enumerate(bars):
        y, length = _TOP + _LINE * number, _PER_DOUBLING * math.log2(ratio)
        colour = "#1f6fb2" if length >= 0 else "#c8561b"
        parts += [
            _text(10, y, work),
            _text(_PEER, y, peer, ' fill="#666"'),
            f'<path d="M{_EVEN} {y - 4}h{length:.1f}" stroke="{colour}" stroke-width="13"/>',
            _text(_EVEN + max(length, 0) + 5, y, f"{ratio:.2f}"),
        ]
    return "\n".join([*parts, "</svg>"]) + "\n"
