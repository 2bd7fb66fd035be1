"""How large an input may be. Each is far above real use, and stops a runaway early."""

import ast
import math

MOST_TRACED_VALUES = 50_000
"""The tensors, views and symbolic sizes that a function makes while it is traced."""
MOST_VALUES = 250_000
"""The lines of Graph text."""
MOST_NESTING = 100
"""Of containers in an argument or a result."""
MOST_LINE_LENGTH = 100_000
"""Characters in a line of Graph text."""
_MOST_TERMS = 1_000
"""Of a written size, were it multiplied out."""


def check_size(tree: ast.expr, depth: int = 0) -> int:
    """A short product of sums can have millions of terms. Returns a bound on their number."""
    if depth > MOST_NESTING:
        raise ValueError(f"a size may be nested {MOST_NESTING} deep at most")
    inner = (node for node in ast.iter_child_nodes(tree) if isinstance(node, ast.expr))
    counts = [check_size(node, depth + 1) for node in inner]
    multiplies = isinstance(tree, ast.BinOp) and isinstance(tree.op, ast.Mult)
    if (terms := math.prod(counts) if multiplies else max(1, sum(counts))) > _MOST_TERMS:
        raise ValueError(f"a size may have {_MOST_TERMS:,} terms at most")
    return terms
