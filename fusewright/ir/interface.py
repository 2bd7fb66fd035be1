"""How a Python call maps to a Graph's inputs, and its outputs back to a return value."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from fusewright.ir.errors import FusewrightError
from fusewright.ir.limits import MOST_NESTING
from fusewright.ir.program import Buffer
from fusewright.ir.sizes import Size


class Record:
    """A public class whose instances cross calls and go into bundles as their named parts."""

    kinds: ClassVar[dict[str, type[Record]]] = {}
    constant: ClassVar[bool] = False
    """Whether it is one compile-time value. Otherwise each part is an argument of its own."""

    def __init_subclass__(cls) -> None:
        Record.kinds.setdefault(cls.__name__, cls)

    def parts(self) -> dict[str, Any]:
        raise NotImplementedError

    @classmethod
    def from_parts(cls, parts: Mapping[str, Any]) -> Self:
        raise NotImplementedError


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


def take_apart(tree: Any) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
    """The items of a tuple, list, dict or record, and how to make another like it from items."""
    if isinstance(tree, dict) or (isinstance(tree, Record) and not tree.constant):
        parts, make = (tree, dict) if isinstance(tree, dict) else (tree.parts(), tree.from_parts)
        return list(parts.values()), lambda items: make(dict(zip(parts, items, strict=True)))
    if isinstance(tree, tuple | list):
        return list(tree), getattr(tree, "_make", type(tree))
    return None


def map_leaves(tree: Any, change: Callable[[Any], Any], depth: int = 0) -> Any:
    """A copy of nested containers with everything inside them changed."""
    if (parts := take_apart(tree)) is None:
        return change(tree)
    if depth == MOST_NESTING:
        raise FusewrightError(
            f"An argument or the result is nested more than {MOST_NESTING} deep, or holds itself. "
            "Flatten it."
        )
    return parts[1]([map_leaves(item, change, depth + 1) for item in parts[0]])


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf  # A container such as `torch.Size` only takes back its own kind of item.

    map_leaves(tree, note)
    return found


def spread(bound: inspect.BoundArguments, change: Callable[[str, Any], Any]) -> None:
    """Replace each argument by `change(name, value)`. Items of *args, **kwargs and records
    get names too.
    """
    taken = set(bound.signature.parameters)

    def unique(name: str) -> str:
        name = "".join(c if f"_{c}".isidentifier() else "_" for c in name)
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    def changed(name: str, value: Any) -> Any:
        if not isinstance(value, Record) or value.constant:
            return change(name, value)
        parts = value.parts().items()
        return value.from_parts({key: change(unique(f"{name}_{key}"), part) for key, part in parts})

    for name, value in bound.arguments.items():
        kind = bound.signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            value = tuple(changed(unique(f"{name}_{i}"), item) for i, item in enumerate(value))
        elif kind is inspect.Parameter.VAR_KEYWORD:
            value = {key: changed(unique(f"{name}_{key}"), item) for key, item in value.items()}
        else:
            value = changed(name, value)
        bound.arguments[name] = value
