"""How a Python call maps to a Graph's inputs, and its outputs back to a return value."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from fusewright.ir.program import Buffer
from fusewright.ir.sizes import Size


@dataclass(frozen=True)
class Slot:
    """Stands in a return value for something that differs from call to call."""

    kind: Literal["result", "argument", "size"]
    key: Any
    """The result's number, the argument's name, or the size."""


@dataclass(frozen=True, eq=False)
class Interface:
    """The calls that one trace of a function is good for."""

    name: str
    signature: inspect.Signature
    constants: Mapping[str, object]
    """The compile-time arguments."""
    arguments: tuple[Buffer, ...]
    guards: tuple[Size, ...]
    written: frozenset[str]
    returns: Any
    """The function's return value, with slots."""


def map_leaves(tree: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of nested tuples, lists and dicts with everything else changed."""
    if isinstance(tree, dict):
        return {key: map_leaves(item, change) for key, item in tree.items()}
    if isinstance(tree, tuple | list):
        items = [map_leaves(item, change) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return change(tree)


def spread(bound: inspect.BoundArguments, change: Callable[[str, Any], Any]) -> None:
    """Replace each argument by `change(name, value)`. Items of *args and **kwargs get names too."""
    taken = set(bound.signature.parameters)

    def unique(name: str) -> str:
        name = "".join(c if f"_{c}".isidentifier() else "_" for c in name)
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    for name, value in bound.arguments.items():
        kind = bound.signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            value = tuple(change(unique(f"{name}_{i}"), item) for i, item in enumerate(value))
        elif kind is inspect.Parameter.VAR_KEYWORD:
            value = {key: change(unique(f"{name}_{key}"), item) for key, item in value.items()}
        else:
            value = change(name, value)
        bound.arguments[name] = value
