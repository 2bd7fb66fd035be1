"""Graph text back to a Graph. The text is a subset of Python's syntax, and is never executed."""

from __future__ import annotations

import ast
import warnings
from typing import Any

from fusewright.ir import sizes
from fusewright.ir.definitions import first_version
from fusewright.ir.dtypes import DTYPES, DType
from fusewright.ir.errors import FusewrightError, Origin
from fusewright.ir.graph import Graph, Node
from fusewright.ir.invalid import InvalidIR
from fusewright.ir.limits import MOST_LINE_LENGTH, MOST_VALUES, check_size
from fusewright.ir.printer import GRAPH_VERSION
from fusewright.ir.sizes import Shape, Size
from fusewright.ir.upgrade import name_composites
from fusewright.ir.verify_graph import verify_graph


def _size(tree: ast.expr) -> Size:
    check_size(tree)
    return sizes.from_syntax(tree)


def _attribute(tree: ast.expr) -> Any:
    match tree:
        case ast.Tuple(elts=items) | ast.List(elts=items):
            return tuple(map(_attribute, items))
        case ast.Constant(value=bool() | float() | str() as value):
            return value
        case ast.Name(id="inf" | "nan" as name):
            return float(name)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            if isinstance(number := _attribute(operand), float):
                return -number
    return _size(tree)


def _type(tree: ast.expr) -> tuple[DType, Shape]:
    match tree:
        case ast.Name(id=name) if name in DTYPES:
            return DTYPES[name], ()
        case ast.Subscript(value=ast.Name(id=name), slice=inside) if name in DTYPES:
            extents = inside.elts if isinstance(inside, ast.Tuple) else [inside]
            return DTYPES[name], tuple(map(_size, extents))
    raise ValueError(f"expected a type such as bf16[M, 64], with one of {', '.join(DTYPES)}")


def _header(statement: ast.stmt | None) -> tuple[str, int]:
    """The graph's name and the text's version."""
    match statement:
        case ast.Expr(
            ast.Call(
                func=ast.Name("graph"),
                args=[ast.Constant(str(name))],
                keywords=[ast.keyword("version", ast.Constant(int(version)))],
            )
        ):
            if version not in range(1, GRAPH_VERSION + 1):
                raise ValueError(
                    f"this is version {version} of the Graph text, and this release reads versions "
                    f"1 to {GRAPH_VERSION}: upgrade Fusewright"
                )
            return name, version
    raise ValueError(f"the text must start with graph('name', version={GRAPH_VERSION})")


class _Reader:
    def __init__(self, name: str, version: int) -> None:
        self.name, self.version = name, version
        self.values: dict[str, Node] = {}
        self.results: list[Node] = []
        self.writes: list[tuple[Node, Node]] = []
        self.guards: list[Size] = []

    def value(self, tree: ast.expr) -> Node:
        if not isinstance(tree, ast.Name) or tree.id not in self.values:
            raise ValueError(f"`{ast.unparse(tree)}` is not defined above this line")
        return self.values[tree.id]

    def read(self, statement: ast.stmt, origin: Origin) -> None:
        match statement:
            case ast.AnnAssign(ast.Name(name), annotation, ast.Call(ast.Name(op), args, keywords)):
                if name in self.values:
                    raise ValueError(f"`{name}` is defined twice")
                attrs = {str(keyword.arg): _attribute(keyword.value) for keyword in keywords}
                if op in ("input", "scalar"):
                    attrs["name"] = name
                operands = tuple(map(self.value, args))
                self.values[name] = node = Node(op, operands, *_type(annotation), attrs, origin)
                if (needed := first_version(node)) > self.version:
                    raise ValueError(f"this `{op}` needs version={needed} in the first line")
            case ast.Assert(ast.Compare(left, [ast.GtE()], [right])):
                self.guards.append(_size(left) - _size(right))
            case ast.Expr(ast.Call(ast.Name("write"), [place, value], [])):
                self.writes.append((self.value(place), self.value(value)))
            case ast.Expr(ast.Call(ast.Name("result"), args, [])):
                self.results.extend(map(self.value, args))
            case _:
                raise ValueError(
                    "expected `name: type = op(...)`, `assert a >= b`, `write` or `result`"
                )

    def graph(self) -> Graph:
        inputs = tuple(node for node in self.values.values() if node.op in ("input", "scalar"))
        return Graph(self.name, inputs, tuple(self.results), tuple(self.writes), tuple(self.guards))


def parse_graph(text: str, path: str = "<text>") -> Graph:
    def error(problem: object, line: int, column: int = 1) -> FusewrightError:
        message = f"Bad Graph text at line {line}, column {column}: {problem}."
        return FusewrightError(message, Origin(path, line))

    lines = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").split("\n")
    if len(lines) > MOST_VALUES:
        raise error(f"the limit is {MOST_VALUES:,} lines", MOST_VALUES + 1)
    for number, each in enumerate(lines, start=1):
        if len(each) > MOST_LINE_LENGTH:
            raise error(
                f"the limit is {MOST_LINE_LENGTH:,} characters", number, MOST_LINE_LENGTH + 1
            )
    indents = [len(line) - len(line.lstrip()) for line in lines] + [0]
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            statements = ast.parse("\n".join(line.strip() for line in lines)).body
    except SyntaxError as problem:
        line = problem.lineno or 1
        raise error(problem.msg, line, indents[line - 1] + (problem.offset or 1)) from None
    except (ValueError, RecursionError, MemoryError):
        raise error("it holds a null byte or is nested too deeply", 1) from None

    line = statements[0].lineno if statements else 1
    try:
        reader = _Reader(*_header(statements[0] if statements else None))
        for statement in statements[1:]:
            line = statement.lineno
            reader.read(statement, Origin(path, line))
        graph = reader.graph()
        verify_graph(graph)
    except (ValueError, RecursionError, InvalidIR) as problem:
        if isinstance(problem, InvalidIR) and problem.node and problem.node.origin:
            line = problem.node.origin.line
        raise error(problem, line, indents[line - 1] + 1) from None
    return name_composites(graph) if reader.version < 3 else graph
