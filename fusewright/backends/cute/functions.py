"""Which values of a body get a function of the column to themselves, and the text of one.

A value has its own if a skeleton calls it, if it is shared, or if it spans several columns.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence

from fusewright.backends.body import indent
from fusewright.backends.cute.body import Scope, before_store
from fusewright.ir.graph import postorder
from fusewright.ir.kernels import (
    Dot,
    Kernel,
    Pair,
    Reduce,
    Store,
    Value,
)


def is_free(node: Value) -> bool:
    """Whether to spell `node` again wherever it is used. The skeleton loads each element once."""
    if node.widens:
        return is_free(node.operands[0])
    return isinstance(node, Dot) or not node.operands


def store_inputs(kernel: Kernel, store: Store) -> list[Value]:
    """The values that the skeleton asks for: the value or its parts, then any position.

    A value that is rounded anyway is stored so, which frees the unrounded one early.
    """
    value = store.value
    if isinstance(value, Reduce) and kernel.partials_of(value):
        return [value.term]
    users = (node for node in kernel.body if not isinstance(node, Store | Pair))
    used = {operand for node in users for operand in node.operands}
    parts = value.operands if isinstance(value, Pair) else [value]
    return [*(x if x in used else before_store(x) for x in parts), *store.positions]


def stored_values(kernel: Kernel) -> list[Value]:
    return [node for store in kernel.stores for node in store_inputs(kernel, store)]


def find_functions(
    roots: Sequence[Value],
    among: Container[Value],
    level: Callable[[Value], int],
    callees: Callable[[Value], Iterable[Value]],
    needs: Callable[[Value], Sequence[Value]] = lambda node: node.operands,
) -> set[Value]:
    """`callees` gives those operands of a value that the skeleton calls as functions."""
    live = postorder(roots, needs)
    called = {*roots, *(callee for node in live for callee in callees(node))}
    callers: dict[Value, set[Value]] = {}
    functions = set()
    for node in reversed(live):
        owners = callers.get(node, set())
        inline = len(owners) == 1 and level(node) == level(next(iter(owners)))
        if node in among and (node in called or not (inline or is_free(node))):
            functions.add(node)
            owners = {node}
        for operand in needs(node):
            callers.setdefault(operand, set()).update(owners)
    return functions


def definition(node: Value, scope: Scope, every: int) -> tuple[str, list[str]]:
    """The name and the lines of the function for `node`, whose value spans `every` columns."""
    result, name = scope.value(node), scope.fresh("f")
    lines = [*scope.lines, f"return {result}"]
    if scope.lines and scope.lines[-1].startswith(f"{result} = "):
        lines[-2:] = [f"return {scope.lines[-1].partition(' = ')[2]}"]
    memo = [] if is_free(node) else [f"@shared({every})"]
    return name, [*memo, f"def {name}(at):", *indent(lines), ""]
