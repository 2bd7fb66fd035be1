"""Branches, loops, variables and index arithmetic that run on the GPU."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32, Uint64
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm, scf

Value: TypeAlias = Any
"""A number in a register, or a Python number if it is known while compiling."""

WARP = 32
WARPGROUP = 128

GROUP_BARRIER, ORDER_BARRIER, EPILOGUE_BARRIER, PRODUCER_BARRIER = 1, 3, 6, 7
"""Named barriers. Each of the first two is followed by those of the other warpgroups."""


@contextmanager
def when(condition: Value) -> Iterator[None]:
    if condition is True:
        yield
        return
    branch = scf.IfOp(cutlass.Boolean(condition).ir_value())
    with ir.InsertionPoint(branch.then_block):
        yield
        scf.YieldOp([])


def first_true(conditions: Sequence[Value], number: int = 0) -> Iterator[int]:
    """A chain of `if`, `elif` and `else`. The body of a `for` over this is recorded for each."""
    if number == len(conditions):
        yield number
        return
    branch = scf.IfOp(cutlass.Boolean(conditions[number]).ir_value(), has_else=True)
    ways = (branch.then_block, [number]), (branch.else_block, first_true(conditions, number + 1))
    for block, numbers in ways:
        with ir.InsertionPoint(block):
            yield from numbers
            scf.YieldOp([])


def loop(start: Value, stop: Value, step: Value = 1, *, unroll: int = 1) -> Iterator[Value]:
    """The body of a `for` over this is recorded once. State that it changes is a `Variable`."""
    kind = Int64 if any(isinstance(bound, Int64) for bound in (start, stop, step)) else Int32
    repeat = scf.ForOp(*(kind(bound).ir_value() for bound in (start, stop, step)))
    repeat.attributes["loop_annotation"] = cutlass.LoopUnroll(count=unroll)
    with ir.InsertionPoint(repeat.body):
        yield kind(repeat.induction_variable)
        scf.YieldOp([])


class Variable:
    """A register that can change inside `when` and `loop`."""

    def __init__(self, value: Value) -> None:
        self._cell = cute.make_rmem_tensor(1, type(value))
        self.set(value)

    def get(self) -> Value:
        return self._cell[0]

    def set(self, value: Value) -> None:
        self._cell[0] = value


def select(condition: Value, a: Value, b: Value) -> Value:
    if isinstance(condition, bool):
        return a if condition else b
    kind = next((type(x) for x in (a, b) if isinstance(x, cutlass.Numeric)), Int32)
    return kind(cutlass.select_(condition, kind(a), kind(b)))


def uniform(value: Value) -> Value:
    """Lane 0's 32-bit `value`. Unlike arithmetic, ptxas does not redo this inside a later loop."""
    return value if isinstance(value, int) else cute.arch.make_warp_uniform(value)


def imin(a: Value, b: Value) -> Value:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else select(a < b, a, b)


def both(a: Value, b: Value) -> Value:
    """Logical and. A Python True, for a condition known to hold, emits no code."""
    return b if a is True else a if b is True else a & b


def imax(a: Value, b: Value) -> Value:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else select(a < b, b, a)


def at_least_one(count: Value) -> Value:
    return imax(count, 1)


def udivmod(value: Value, by: Value) -> tuple[Value, Value]:
    """`divmod` of numbers that are not negative, which spares the corrections for sign."""
    if isinstance(value, int) and isinstance(by, int):
        return divmod(value, by)
    signed, unsigned = (Int64, Uint64) if Int64 in (type(value), type(by)) else (Int32, Uint32)
    quotient = signed(unsigned(value) // unsigned(by))
    return quotient, signed(value) - quotient * signed(by)


def ceil_div(value: Value, by: Value) -> Value:
    return udivmod(value + (by - 1), by)[0]


def listed(first: int, count: int) -> str:
    """The operands of inline PTX from that number on, as one register or a vector of them."""
    names = ", ".join(f"%{first + i}" for i in range(count))
    return names if count == 1 else f"{{ {names} }}"


def update(registers: Sequence[Variable], code: str, *operands: Value) -> None:
    values = ptx_in_place(code, [cell.get() for cell in registers], *operands)
    for cell, value in zip(registers, values, strict=True):
        cell.set(value)


def ptx_in_place(code: str, registers: Sequence[Value], *operands: Value) -> list[Value]:
    """Inline PTX that updates 32-bit `registers`. They come first, and `operands` follow."""
    kind, count = type(registers[0]), len(registers)
    letter = "f" if kind is cutlass.Float32 else "r"
    constraints = [*[f"={letter}"] * count, *["r"] * len(operands), *map(str, range(count))]
    results = llvm.inline_asm(
        llvm.StructType.get_literal([kind.mlir_type] * count),
        [value.ir_value() for value in (*map(Int32, operands), *registers)],
        code.replace("%", "$"),
        ",".join(constraints),
        has_side_effects=True,
    )
    return [kind(llvm.extractvalue(kind.mlir_type, results, [at])) for at in range(count)]


def ptx(
    code: str, results: Any, *operands: Value, pure: bool = True, only_if: Value = None
) -> Value:
    """Inline PTX. In `code`, `%0`, `%1`, ... are the results and then the operands."""
    types = list(results) if isinstance(results, tuple) else [results]
    if only_if is not None and only_if is not True:
        # As a predicate operand, a condition that reduces to a constant would not assemble.
        code = f"{{ .reg .pred go; setp.ne.s32 go, %{len(types) + len(operands)}, 0; @go {code} }}"
        operands = (*operands, select(only_if, 1, 0))
    names = [f"{{$w{i}}}" for i in range(len(types))] + [f"{{$r{i}}}" for i in range(len(operands))]
    for number, name in reversed(list(enumerate(names))):
        code = code.replace(f"%{number}", name)
    return cute.arch.inline_ptx(
        code,
        write_only_types=types,
        read_only_args=list(operands),
        has_side_effects=not pure or not types,
    )
