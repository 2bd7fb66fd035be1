"""The manual's charts, as SVG."""

from __future__ import annotations

import itertools
import math
import operator
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from typing import Any

from benchmarks import scores
from benchmarks.shapes import POPULATIONS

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
_PEER, _EVEN, _LONGEST_BAR = 200, 420, 260
"""Where peers' names start, where a ratio of 1 is, and how far a bar may go, in pixels."""
_BLUE, _ORANGE = "#1f6fb2", "#c8561b"
_RATIO_TICKS = (0.25, 0.35, 0.5, 0.65, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 2, 3, 4, 6, 8)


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
    """For each row and each library, the geometric mean of its time over ours."""
    title = f"How many times as fast Fusewright is, on an {results['card']}"
    return _bar_chart(title, list(_bars(results)), (1, 2, 4))


def models_chart(results: Mapping[str, Any]) -> str:
    """A bar for each case of `models`."""
    bars = []
    for model, cases in itertools.groupby(results["drawn"]["models"]["cases"], lambda c: c["kind"]):
        for number, case in enumerate(cases):
            if ratio := scores.ratio(case):
                bars.append(("" if number else model, case["label"].removeprefix(model), ratio))
    title = f"How many times as fast as Inductor the backend is, on an {results['card']}"
    return _bar_chart(title, bars, (1, 1.5, 2, 3, 4))


def _bar_chart(title: str, bars: Sequence[tuple[str, str, float]], ticks: Sequence[float]) -> str:
    farthest = max([*ticks, *(ratio for *_, ratio in bars)])
    height, per_doubling = _TOP + _LINE * len(bars), _LONGEST_BAR / math.log2(farthest)
    parts = []
    for tick in ticks:
        x, colour = _EVEN + per_doubling * math.log2(tick), "#222" if tick == 1 else "#ddd"
        parts.append(f'<path d="M{x:.0f} {_TOP - 16}V{height - 8}" stroke="{colour}"/>')
        parts.append(_text(x, _TOP - 20, str(tick), ' text-anchor="middle" fill="#666"'))
    for number, (work, peer, ratio) in enumerate(bars):
        y, length = _TOP + _LINE * number, per_doubling * math.log2(ratio)
        colour = _BLUE if length >= 0 else _ORANGE
        parts += [
            _text(10, y, work),
            _text(_PEER, y, peer, ' fill="#666"'),
            f'<path d="M{_EVEN} {y - 4}h{length:.1f}" stroke="{colour}" stroke-width="13"/>',
            _text(_EVEN + max(length, 0) + 5, y, f"{ratio:.2f}"),
        ]
    return _svg(height, title, parts)


def _svg(height: int, title: str, parts: Iterable[str]) -> str:
    start = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}"'
        ' font-family="sans-serif" font-size="13" fill="#222">',
        f'<rect width="{_WIDTH}" height="{height}" fill="#fff"/>',
        _text(10, 20, title, ' font-weight="bold"'),
    ]
    return "\n".join([*start, *parts, "</svg>"]) + "\n"


def _dot(x: float, y: float, has_epilogue: bool) -> str:
    paint = (
        f'fill="none" stroke="{_ORANGE}" stroke-width="1.6"' if has_epilogue else f'fill="{_BLUE}"'
    )
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.2" {paint}/>'


def scatter(results: Mapping[str, Any]) -> str:
    """A dot for each case of `any-m`. Both axes are logarithmic."""
    pairs = scores.rated(results["drawn"]["any-m"]["cases"])
    (worst, worst_case), (best, _) = pairs[0], pairs[-1]
    low, high = min(worst, 0.9), max(best, 1.25) * 1.04
    low /= (high / low) ** 0.1  # Leaves room for the worst case's label.
    left, right, top, bottom, height = 50, _WIDTH - 24, 58, 340, 386

    def x_of(m: int) -> float:
        return left + 8 + (right - left - 16) * math.log(m, POPULATIONS["any-m"].tokens[1])

    def y_of(ratio: float) -> float:
        return top + (bottom - top) * math.log(high / ratio, high / low)

    parts = []
    for m in (1 << power for power in range(14)):
        parts.append(f'<path d="M{x_of(m):.0f} {top}V{bottom}" stroke="#eee"/>')
        parts.append(_text(x_of(m), bottom + 17, str(m), ' text-anchor="middle" fill="#666"'))
    parts.append(_text((left + right) / 2, height - 10, "M (tokens)", ' text-anchor="middle"'))
    for tick in (tick for tick in _RATIO_TICKS if low <= tick <= high):
        y, colour = y_of(tick), "#222" if tick == 1 else "#ddd"
        parts.append(f'<path d="M{left} {y:.1f}H{right}" stroke="{colour}"/>')
        parts.append(_text(left - 6, y + 4, f"{tick:g}", ' text-anchor="end" fill="#666"'))
    for start, has_epilogue, words in (
        (left + 8, False, "bare GEMM"),
        (left + 120, True, "with an epilogue, against cuBLAS and then Inductor"),
    ):
        parts += [_dot(start, 40, has_epilogue), _text(start + 9, 44, words, ' fill="#666"')]
    parts += [_dot(x_of(c["shape"][0]), y_of(ratio), bool(c["epilogue"])) for ratio, c in pairs]

    x, y = x_of(worst_case["shape"][0]), y_of(worst)
    anchor = "start" if x < _WIDTH / 2 else "end"
    parts += [
        f'<circle cx="{x:.1f}" cy="{y:.1f}" r="6.5" fill="none" stroke="#222"/>',
        _text(
            x,
            y + 20,
            f"worst: {worst:.2f} at {scores.label(worst_case)}",
            f' text-anchor="{anchor}"',
        ),
    ]
    title = f"How many times as fast as cuBLAS, in {len(pairs)} BF16 GEMMs on an {results['card']}"
    return _svg(height, title, parts)


def _curves(left: int, name: str, curves: Mapping[str, Sequence[float]]) -> Iterator[str]:
    """One plot of lines over the steps, by their colours."""
    values = [value for curve in curves.values() for value in curve]
    low, high, top, bottom, width = min(values), max(values), 80, 260, 290
    yield _text(left, top - 12, name)
    yield f'<path d="M{left} {top}V{bottom}h{width}" fill="none" stroke="#222"/>'
    for y, value in (top + 4, high), (bottom, low):
        yield _text(left - 5, y, f"{value:.2g}", ' text-anchor="end" fill="#666"')
    for colour, curve in curves.items():
        xs = (left + width * step / (len(curve) - 1) for step in range(len(curve)))
        ys = (bottom - (bottom - top) * (value - low) / (high - low) for value in curve)
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))
        yield f'<polyline points="{points}" fill="none" stroke="{colour}"/>'
    yield _text(left + width, bottom + 17, f"step {len(curve)}", ' text-anchor="end" fill="#666"')


def loss_chart(losses: Mapping[str, Any]) -> str:
    """The three losses, which lie on top of each other, and their distances from eager's."""
    colours = {"eager": "#222", "Inductor": _ORANGE, "Fusewright": _BLUE}
    curves = {colour: losses[name] for name, colour in colours.items()}
    gaps = {c: [*map(operator.sub, curve, losses["eager"])] for c, curve in curves.items()}
    names = (_text(10 + 90 * n, 42, x, f' fill="{colours[x]}"') for n, x in enumerate(colours))
    plots = *_curves(50, "loss", curves), *_curves(440, "loss minus eager's", gaps)
    return _svg(290, f"Training a small Llama on an {losses['card']}", [*names, *plots])
