"""Which values of a body get a function of the column to themselves, and the text of one.

A value has its own if a skeleton calls it, if it is shared, or if it spans several columns.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable

from fusewright.backends.body import indent
from fusewright.backends.cute.body import Scope, before_store
from fusewright.ir.graph import Node, reachable
from fusewright.ir.program import PAIR, Kernel


def is_free(node: Node) -> bool:
    """Whether to spell `node` again wherever it is used. The skeleton loads each element once."""
    widens = node.op == "cast" and node.dtype == node.operand.dtype.wide and is_free(node.operand)
    return widens or node.op == "dot" or not node.operands


def store_inputs(kernel: Kernel, store: Node) -> list[Node]:
    """A value that is rounded anyway is stored so, which frees the unrounded one early."""
    value, *position = store.operands
    if kernel.skeleton == "gemm" and value.op == "reduce":
        return [value.operand]
    used = {x for node in kernel.body if node.op not in ("store", "pair") for x in node.operands}
    parts = value.operands if value.op == "pair" else [value]
    return [*(x if x in used else before_store(x) for x in parts), *position]


def find_functions(
    kernel: Kernel, among: Container[Node], level: Callable[[Node], int], also: Iterable[Node] = ()
) -> set[Node]:
    stored = [node for store in kernel.stores for node in store_inputs(kernel, store)]
    live, called = reachable(stored), {*stored, *also}
    for node in live:
        whole = kernel.skeleton == "gemm" and node.attrs.get("axis") == PAIR
        if node.op in ("reduce", "block_reduce", "unpair") and not whole:
            called.add(node.operand)
        if kernel.skeleton == "gemm" and node.op == "load" and node not in kernel.mainloop_loads:
            called.update(node.operands)
    callers: dict[Node, set[Node]] = {}
    functions = set()
    for node in reversed(live):
        owners = callers.get(node, set())
        inline = len(owners) == 1 and level(node) == level(next(iter(owners)))
        if node in among and (node in called or not (inline or is_free(node))):
            functions.add(node)
            owners = {node}
        for operand in node.operands:
            callers.setdefault(operand, set()).update(owners)
    return functions


def definition(node: Node, scope: Scope, every: int) -> tuple[str, list[str]]:
    """The name and the lines of the function for `node`, whose value spans `every` columns."""
    result, name = scope.value(node), scope.fresh("f")
    lines = [*scope.lines, f"return {result}"]
    if scope.lines and scope.lines[-1].startswith(f"{result} = "):
        lines[-2:] = [f"return {scope.lines[-1].partition(' = ')[2]}"]
    memo = [] if is_free(node) else [f"@shared({every})"]
    return name, [*memo, f"def {name}(at):", *indent(lines), ""]
