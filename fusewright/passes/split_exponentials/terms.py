"""Expands the terms of a sum into products in which the logits and the statistics can be parted."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fusewright.ir.builder import Builder
from fusewright.ir.definitions import folded
from fusewright.ir.dtypes import F32
from fusewright.ir.graph import Node
from fusewright.passes.nodes import is_per_row
from fusewright.passes.split_exponentials.rows import Row

_MOST_PRODUCTS = 4
_NEGATED = {"add": "sub", "sub": "add", "mul": "mul", "div": "div"}


class Step(NamedTuple):
    """`x op operand`, for one of add, sub, mul and div."""

    op: str
    operand: Node


def apply_steps(build: Builder, x: Node, steps: tuple[Step, ...]) -> Node:
    for op, operand in steps:
        x = folded(build.pointwise(op, x, operand))
    return x


@dataclass(frozen=True)
class Affine:
    """`logits` after steps by values for each row. No statistic multiplies or divides them."""

    logits: Node
    steps: tuple[Step, ...] = ()

    @property
    def scaling(self) -> tuple[Step, ...]:
        """What the steps do to a difference between two logits."""
        return tuple(step for step in self.steps if step.op in ("mul", "div"))

    def then(self, op: str, operand: Node) -> Affine:
        return Affine(self.logits, (*self.steps, Step(op, operand)))

    def negated(self, build: Builder) -> Affine:
        x = self.logits
        logits = x.operand if x.op == "neg" else build.pointwise("neg", x)
        return Affine(logits, tuple(Step(_NEGATED[op], operand) for op, operand in self.steps))


@dataclass(frozen=True)
class Product:
    """where(mask, scales * weights * power(exponent) * linear, 0). Any part may be missing.

    There is one linear factor at most, so a square such as a variance is never multiplied out.
    """

    scales: tuple[Step, ...] = ()
    """Factors and divisors with one value for each row, which may be statistics."""
    weights: tuple[Step, ...] = ()
    """Factors and divisors that vary along the row, and are known in the epilogue."""
    masks: tuple[Node, ...] = ()
    power: str = "exp"
    exponent: Affine | None = None
    linear: Affine | None = None


class NotSeparable(Exception):
    """The logits and the statistics are combined in a way that no product can hold."""


def _is_constant(node: Node, value: float) -> bool:
    return node.op == "const" and node.attrs["value"] == value


def _times(a: Product, b: Product) -> Product:
    # Outside its mask a product is 0, and 0 times a late factor may be NaN.
    if (a.exponent and b.exponent) or (a.linear and b.linear) or a.masks or b.masks:
        raise NotSeparable
    return Product(
        a.scales + b.scales,
        a.weights + b.weights,
        power=a.power if a.exponent else b.power,
        exponent=a.exponent or b.exponent,
        linear=a.linear or b.linear,
    )


def _by_leaf(product: Product, op: str, leaf: Node) -> Product:
    if product.masks and leaf.op != "const":
        raise NotSeparable
    if is_per_row(leaf):
        return replace(product, scales=(*product.scales, Step(op, leaf)))
    return replace(product, weights=(*product.weights, Step(op, leaf)))


class _Expander:
    def __init__(self, row: Row) -> None:
        self.row, self.build = row, row.build

    def affine(self, node: Node) -> Affine | None:
        if node.dtype != F32 or is_per_row(node):
            return None
        if node not in self.row.late:
            return Affine(node)
        if node.op == "neg":
            inner = self.affine(node.operand)
            return inner and inner.negated(self.build)
        if node.op == "log":
            return self._logarithm(node.operand)
        return self._affine_step(node) if node.op in _NEGATED else None

    def _affine_step(self, node: Node) -> Affine | None:
        a, b = node.operands
        swapped = b in self.row.late or is_per_row(a)
        if swapped and node.op == "div":
            return None
        main, other = (b, a) if swapped else (a, b)
        if other in self.row.late or (inner := self.affine(main)) is None:
            return None
        op = node.op
        if swapped and op == "sub":
            inner, op = inner.negated(self.build), "add"
        if op in ("mul", "div"):
            known = is_per_row(other) and not self.row.is_statistic(other)
            return inner.then(op, other) if known else None
        if is_per_row(other):
            return inner.then(op, other)
        # A bias that is added after the statistic joins the logits.
        if inner.scaling:
            return None
        return Affine(self.build.pointwise(op, inner.logits, other), inner.steps)

    def _logarithm(self, node: Node) -> Affine | None:
        """log(scale * exp(x)) is x + log(scale), as in the logarithm of a softmax."""
        product, *others = self.products(node)
        if others or not product.exponent or product.linear or product.weights or product.masks:
            return None
        build, result = self.build, product.exponent
        if product.power == "exp2":
            result = result.then("mul", build.const(float(np.float32(math.log(2)))))
        scale = apply_steps(build, build.const(1), product.scales)
        return result.then("add", build.pointwise("log", scale))

    def products(self, node: Node) -> list[Product]:
        """Products whose sum is `node`."""
        if node.dtype != F32:
            raise NotSeparable
        if node not in self.row.late:
            return [_by_leaf(Product(), "mul", node)]
        if linear := self.affine(node):
            return [Product(linear=linear)]
        found = self._expanded(node)
        if len(found) > _MOST_PRODUCTS:
            raise NotSeparable
        return found

    def _negated(self, node: Node) -> list[Product]:
        return [_by_leaf(product, "mul", self.build.const(-1)) for product in self.products(node)]

    def _expanded(self, node: Node) -> list[Product]:
        late = self.row.late
        match node.op, node.operands:
            case ("exp" | "exp2") as power, [x]:
                return [self._exponential(power, x)]
            case "neg", [x]:
                return self._negated(x)
            case "add", [a, b]:
                return self.products(a) + self.products(b)
            case "sub", [a, b]:
                return self.products(a) + self._negated(b)
            case ("mul" | "div") as op, [a, b] if b not in late:
                return [_by_leaf(product, op, b) for product in self.products(a)]
            case "mul", [a, b] if a not in late:
                return [_by_leaf(product, "mul", a) for product in self.products(b)]
            case "mul", [a, b]:
                pairs = itertools.product(self.products(a), self.products(b))
                return list(itertools.starmap(_times, pairs))
            case "select", [mask, a, b] if mask not in late and not self.row.is_statistic(mask):
                inverse = self.build.pointwise("invert", mask)
                return self._masked(mask, a) + self._masked(inverse, b)
        raise NotSeparable

    def _masked(self, mask: Node, node: Node) -> list[Product]:
        products = [] if _is_constant(node, 0) else self.products(node)
        return [replace(product, masks=(*product.masks, mask)) for product in products]

    def _exponential(self, power: str, node: Node) -> Product:
        masks: tuple[Node, ...] = ()
        if node in self.row.late and node.op == "select":
            mask, a, b = node.operands
            if mask in self.row.late or self.row.is_statistic(mask):
                raise NotSeparable
            if _is_constant(b, -math.inf):
                masks, node = (mask,), a
            elif _is_constant(a, -math.inf):
                masks, node = (self.build.pointwise("invert", mask),), b
        if (exponent := self.affine(node)) is None:
            raise NotSeparable
        return Product(masks=masks, power=power, exponent=exponent)


def products(row: Row) -> list[Product]:
    """Products whose sum is the row's terms. Each has an exponent, a linear factor or both."""
    found = _Expander(row).products(row.terms)
    if not all(product.exponent or product.linear for product in found):
        raise NotSeparable
    return found
