"""The memory-bound programs of `any-rows`, as a seed draws them. Nothing here needs torch.

A program reads a bfloat16 tensor, or gathers its rows, does some elementwise work on it, and ends
in a way that its kind decides.
"""

from __future__ import annotations

import math
import random
from dataclasses import dataclass
from typing import Literal, NamedTuple

ROW = "any-rows"
PROGRAMS = 100
FEWEST_BYTES, MOST_BYTES = 10**6, 10**9

_FEWEST_ROWS = 16
_WIDTHS = 32, 16384

Shape = tuple[int, ...]
Operand = Literal["tile", "for each column", "for each row"]

OPERANDS: dict[str, tuple[Operand, ...]] = {
    "halved": (),
    "gelu": (),
    "affine": ("for each column", "for each column"),
    "weighted": ("for each row",),
    "residual": ("tile",),
    "gated": ("tile",),
}
"""What each sort of elementwise work reads besides the tensor."""
REDUCTIONS = "sum", "max", "squares"


@dataclass(frozen=True)
class Kind:
    inner: tuple[tuple[int, int], ...] = (_WIDTHS,)
    """The range of each axis but the first, which takes what is left of the bytes."""
    reduced: tuple[int, ...] = ()
    """The axes that the result lacks."""
    indexed: int = 0
    """The leading axes that an index covers."""
    result_bytes: int = 2
    reads: int = 1
    """Twice if no element can be written before all have been read."""
    unit: int = 1
    """What the last axis must be a multiple of."""


KINDS = {
    "elementwise": Kind(),
    "normalize": Kind(),
    "reduce-short": Kind(((2, 64),), reduced=(1,)),
    "reduce-long": Kind(((1024, 1 << 22),), reduced=(1,)),
    "reduce-leading": Kind(reduced=(0,)),
    "reduce-middle": Kind(((2, 512), (32, 4096)), reduced=(1,)),
    "reduce-all": Kind(reduced=(0, 1)),
    "transpose": Kind(),
    "gather": Kind(indexed=1),
    "gather-reduce": Kind(((2, 16), (256, 8192)), reduced=(1,), indexed=2),
    "scatter": Kind(indexed=1),
    "quantize-row": Kind(result_bytes=1),
    "quantize-block": Kind(((128, 16384),), result_bytes=1, unit=128),
    "quantize-tensor": Kind(result_bytes=1, reads=2),
}


class Program(NamedTuple):
    kind: str
    """One of `KINDS`, or the name of a known case."""
    shape: Shape
    work: str = ""
    reduction: str = ""

    def __str__(self) -> str:
        steps = ", ".join(filter(None, (self.work, self.reduction)))
        return f"{self.kind} {'x'.join(map(str, self.shape))}" + (f" ({steps})" if steps else "")


def operand_shapes(program: Program) -> list[Shape]:
    *rows, width = program.shape
    shapes = {"tile": program.shape, "for each column": (width,), "for each row": (*rows, 1)}
    return [shapes[operand] for operand in OPERANDS[program.work]]


def traffic(program: Program) -> int:
    """The bytes that must move, not counting a quantised result's scales."""
    kind, shape = KINDS[program.kind], program.shape
    read = 2 * sum(map(math.prod, (shape, *operand_shapes(program))))
    index = 8 * math.prod(shape[: kind.indexed]) if kind.indexed else 0
    kept = (size for axis, size in enumerate(shape) if axis not in kind.reduced)
    return kind.reads * read + index + kind.result_bytes * math.prod(kept)


def _rounded(size: float, odd: bool) -> int:
    """Down to an odd size, or to one that is as round as those of models."""
    unit = 64 if size >= 256 else 8 if size >= 16 else 2
    return max(3, (int(size) - 1) | 1) if odd else max(2, int(size) // unit * unit)


def _program(name: str, odd: bool, generator: random.Random) -> Program:
    def between(least: float, most: float) -> float:
        return least * math.pow(max(most, least) / least, generator.random())

    kind, work = KINDS[name], generator.choice(list(OPERANDS))
    reduction = generator.choice(REDUCTIONS) if kind.reduced else ""
    wanted, inner = between(FEWEST_BYTES, MOST_BYTES), list[int]()
    for least, most in kind.inner:
        room = wanted / (2 * _FEWEST_ROWS * math.prod(inner))
        inner.append(_rounded(between(least, min(most, room)), odd))
    inner[-1] = math.ceil(inner[-1] / kind.unit) * kind.unit

    def with_rows(rows: int) -> Program:
        return Program(name, (rows, *inner), work, reduction)

    fixed = traffic(with_rows(0))
    return with_rows(_rounded((wanted - fixed) / (traffic(with_rows(1)) - fixed), odd))


def draw(seed: int, count: int = PROGRAMS) -> list[Program]:
    """The kinds take turns. Every second round of them has odd sizes."""
    generator, names, found = random.Random(f"{ROW} {seed}"), list(KINDS), list[Program]()
    while len(found) < count:
        turn, number = divmod(len(found), len(names))
        program = _program(names[number], turn % 2 == 1, generator)
        if FEWEST_BYTES <= traffic(program) <= MOST_BYTES:
            found.append(program)
    return found
