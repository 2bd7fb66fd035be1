"""Finds the part of a prologue that packed 16-bit arithmetic can do for two 4-bit codes at once.

A decoder is judged by the values that it gives for each code, so its spelling does not matter.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

import numpy as np

from fusewright.backends.cute.conventions import HALF_FORMATS
from fusewright.backends.cute.gemm import tables
from fusewright.backends.cute.gemm.tables import NUMPY_TYPES, Table
from fusewright.ir import sizes
from fusewright.ir.dtypes import BF16, E8M0, F16, F32, FP8, I16, I32, I64, DType
from fusewright.ir.kernels import Axes, Load, Value, reachable

_CODES = np.arange(16)
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_HOLD_SMALL_INTEGERS = BF16, F16, F32, I16, I32, I64
_LARGEST_SMALL = 256
"""Each of those types holds the integers up to this."""


@dataclass(frozen=True)
class Nibbles:
    """`node` is `(number - zero) * scale` in `dtype`. The device's class of this name says more."""

    node: Value
    dtype: DType
    least: int | None = None
    flip: int = 0
    zero: Value | None = None
    scale: Value | None = None
    folds: bool = False

    @property
    def inputs(self) -> list[Value]:
        return [value for value in (self.zero, self.scale) if value]

    @property
    def instructions(self) -> int:
        """For a pair, its load included."""
        return (6 if self.least is None else 4) + bool(self.scale) - self.folds


def _number_tables(root: Value, packed: Load, within: Axes) -> dict[Value, Table]:
    """For each value that only depends on an element's own code, what it is for the 16 codes."""
    extents = [sizes.estimate(axis.extent) for axis in within]
    found: dict[Value, list[Table]] = {}
    for place, point in enumerate(itertools.product(*map(range, extents))):
        byte, high = divmod(place, 2)
        items = (np.arange(256) << 8 * byte).astype(NUMPY_TYPES[packed.dtype])
        axes = {axis.name: at for axis, at in zip(within, point, strict=True)}
        known = tables.tabulated(root, {packed: items}, axes)
        for node, table in known.items():
            if not table.ndim or node.dtype.kind == "bool":
                continue
            by_other_code = table.reshape(16, 16).T if high else table.reshape(16, 16)
            alone = packed.dtype.size == 1 or not tables.bits_read(node, known) & ~(255 << 8 * byte)
            if alone and (by_other_code == by_other_code[0]).all():
                found.setdefault(node, []).append(by_other_code[0])
    whole = ((node, each) for node, each in found.items() if len(each) == np.prod(extents))
    return {node: each[0] for node, each in whole if np.equal(each, each[0]).all()}


class _Matcher:
    def __init__(
        self, numbers: dict[Value, Table], by_group: Container[Value], dtype: DType
    ) -> None:
        self.numbers, self.by_group, self.dtype = numbers, by_group, dtype

    def _number(self, node: Value) -> Nibbles | None:
        if (table := self.numbers.get(node)) is None:
            return None
        if table.astype(np.float64).tobytes() == np.concatenate([_E2M1, -_E2M1]).tobytes():
            return Nibbles(node, self.dtype)
        least = table.min()
        flips = (flip for flip in (0, 8) if (table == (_CODES ^ flip) + least).all())
        flip = next(flips, None)
        if flip is None or not self._is_small(table):
            return None
        return Nibbles(node, self.dtype, int(least), flip)

    def _is_small(self, table: Table) -> bool:
        """Whether they are integers that stay exact, also less the power that holds a code."""
        power = 2 ** HALF_FORMATS[self.dtype].mantissa
        whole = tables.is_exact(table, I16) and np.abs(table).max() <= _LARGEST_SMALL
        return whole and tables.is_exact(np.asarray(table.min(-1)) - float(power), self.dtype)

    def _centred(self, node: Value) -> Nibbles | None:
        """A number, perhaps less a zero point."""
        if number := self._number(node):
            return number
        difference = node
        while difference.op == "cast" and difference.dtype in _HOLD_SMALL_INTEGERS:
            difference = difference.operands[0]
        if difference.op != "sub" or (zero := difference.operands[1]) not in self.by_group:
            return None
        number, zeros = self._number(difference.operands[0]), tables.possible_values(zero)
        if number is None or number.least is None or zeros is None:
            return None
        differences = self.numbers[number.node] - zeros.astype(np.float64)[:, None]
        return replace(number, node=node, zero=zero) if self._is_small(differences) else None

    def _holds(self, scale: Value) -> bool:
        if scale.op == "cast" and scale.operands[0].dtype in (self.dtype, *FP8):
            return True
        values = tables.possible_values(scale)
        return values is not None and tables.is_exact(values, self.dtype)

    def _scaled(self, node: Value) -> Iterator[Nibbles]:
        """The product is exact in fp32, so rounding it to 16 bits is the only rounding."""
        if node.op == "cast" and node.dtype == self.dtype and node.operands[0].op == "mul":
            for value, scale in itertools.permutations(node.operands[0].operands):
                if scale in self.by_group and self._holds(scale) and (x := self._centred(value)):
                    yield replace(x, node=node, scale=scale)

    def match(self, node: Value) -> Nibbles | None:
        return next(self._scaled(node), None) or self._centred(node)


def find_nibbles(
    root: Value, packed: Load, within: Axes, by_group: Container[Value]
) -> Nibbles | None:
    """The last such value before `root`. `within` counts the codes of one of `packed`'s items."""
    if packed.dtype.kind != "int":
        return None
    dtype = root.dtype if root.dtype in HALF_FORMATS else F16
    matcher = _Matcher(_number_tables(root, packed, within), by_group, dtype)
    floats = (node for node in reversed(reachable([root])) if node.dtype in (BF16, F16, F32))
    found = next(filter(None, map(matcher.match, floats)), None)
    if found and found.node is root and found.least is None and found.scale:
        # The scales of MXFP4 are seldom above 1. Those of NVFP4 nearly always are.
        return replace(found, folds=any(x.dtype == E8M0 for x in reachable([found.scale])))
    return found
