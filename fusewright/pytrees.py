"""Nested arguments and results, as PyTorch's pytrees."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import torch
from torch.utils import _pytree as pytree

from fusewright.ir.errors import FusewrightError
from fusewright.ir.interface import Slot
from fusewright.ir.limits import MOST_NESTING


class PytreeNode:
    """A public class whose instances pass through calls and into bundles as their named parts."""

    classes: ClassVar[dict[str, type[PytreeNode]]] = {}
    """Every subclass, under the name that bundles store."""
    constant: ClassVar[bool] = False
    """True if an instance is one compile-time value. Otherwise each part is an argument."""
    shared_parts: tuple[str, ...] = ()
    """The parts that other values also use, as a slice may, so that a call must not write them."""

    def __init_subclass__(cls) -> None:
        PytreeNode.classes.setdefault(cls.__name__, cls)
        pytree.register_pytree_node(
            cls,
            lambda node: (list(node.parts().values()), tuple(node.parts())),
            lambda values, names: cls.from_parts(dict(zip(names, values, strict=True))),
            flatten_with_keys_fn=_flatten_with_keys,
        )

    def parts(self) -> dict[str, Any]:
        raise NotImplementedError

    @classmethod
    def from_parts(cls, parts: Mapping[str, Any]) -> Self:
        raise NotImplementedError


def _flatten_with_keys(node: PytreeNode) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
    parts = node.parts()
    return [(pytree.GetAttrKey(name), part) for name, part in parts.items()], tuple(parts)


class _Subclass:
    """Stands in for a subclass of tuple or list, which pytree would take for a leaf."""

    def __init__(self, items: list[Any], make: Callable[[Any], Any]) -> None:
        self.items, self.make = items, make


pytree.register_pytree_node(
    _Subclass, lambda node: (node.items, node.make), lambda items, make: make(items)
)


def _is_constant_node(value: object) -> bool:
    return isinstance(value, PytreeNode) and value.constant


def _with_known_nodes(tree: Any) -> Any:
    """`tree`, with each container of a class that pytree does not know replaced by one it does."""

    def known(leaf: Any) -> Any:
        if isinstance(leaf, dict):
            return _with_known_nodes(dict(leaf))
        if isinstance(leaf, tuple | list):
            return _Subclass(_with_known_nodes(list(leaf)), getattr(leaf, "_make", type(leaf)))
        return leaf

    return pytree.tree_map(known, tree, is_leaf=_is_constant_node)


def _depth(spec: pytree.TreeSpec) -> int:
    return max((1 + _depth(child) for child in spec.children()), default=0)


def _too_deep() -> FusewrightError:
    return FusewrightError(
        f"An argument or the result is nested more than {MOST_NESTING} deep, or holds itself. "
        "Flatten it."
    )


def flatten(tree: Any) -> tuple[list[Any], pytree.TreeSpec]:
    """The leaves of `tree` and its structure. A constant node, such as a `Format`, is a leaf."""
    try:
        found, spec = pytree.tree_flatten(_with_known_nodes(tree), is_leaf=_is_constant_node)
        if _depth(spec) <= MOST_NESTING:
            return found, spec
    except RecursionError:
        pass
    raise _too_deep()


def leaves(tree: Any) -> list[Any]:
    return flatten(tree)[0]


def map_leaves(tree: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of `tree` with `change` applied to each leaf."""
    found, spec = flatten(tree)
    return spec.unflatten([change(leaf) for leaf in found])


def _holds_data(value: object, depth: int = 0) -> bool:
    """False for a constant, or for tuples and lists of constants. A dict is never a constant."""
    if depth > MOST_NESTING:
        raise _too_deep()
    if isinstance(value, tuple | list | dict):
        found = [_holds_data(item, depth + 1) for item in _items(value).values()]
        return isinstance(value, dict) or any(found)
    if isinstance(value, PytreeNode):
        return not value.constant
    return isinstance(value, torch.Tensor | Slot)


def _items(container: Any) -> Mapping[Any, Any]:
    return container if isinstance(container, dict) else dict(enumerate(container))


def parts_of(argument: object) -> Mapping[Any, Any] | None:
    """The parts of an argument that is passed part by part, by name, key or position."""
    if isinstance(argument, PytreeNode):
        return None if argument.constant else argument.parts()
    is_container = isinstance(argument, tuple | list | dict) and _holds_data(argument)
    return _items(argument) if is_container else None


def with_parts(argument: Any, parts: Mapping[Any, Any]) -> Any:
    """Another such argument, with those parts."""
    if isinstance(argument, PytreeNode):
        return argument.from_parts(parts)
    if isinstance(argument, dict):
        return dict(parts)
    return getattr(argument, "_make", type(argument))(list(parts.values()))


def _changed(
    change: Callable[[str, Any], Any], unique: Callable[[str], str], name: str, value: Any
) -> Any:
    if (parts := parts_of(value)) is None:
        return change(name, value)
    if not isinstance(value, PytreeNode):
        change(name, ("dict" if isinstance(value, dict) else type(value).__name__, *parts))
    named = {key: unique(f"{name}_{key}") for key in parts}
    return with_parts(value, {k: _changed(change, unique, named[k], v) for k, v in parts.items()})


def map_arguments(bound: inspect.BoundArguments, change: Callable[[str, Any], Any]) -> None:
    """Replace each argument by `change(name, value)`.

    Each item of *args and **kwargs, and each part of an argument that has parts, is an argument
    with a name of its own. Bundles store those names. A container's own name stands for a constant:
    its type and its keys.
    """
    taken = set(bound.signature.parameters)

    def unique(name: str) -> str:
        name = "".join(c if f"_{c}".isidentifier() else "_" for c in name)
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    changed = functools.partial(_changed, change, unique)
    for name, value in bound.arguments.items():
        kind = bound.signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            value = tuple(changed(unique(f"{name}_{i}"), item) for i, item in enumerate(value))
        elif kind is inspect.Parameter.VAR_KEYWORD:
            value = {key: changed(unique(f"{name}_{key}"), item) for key, item in value.items()}
        else:
            value = changed(name, value)
        bound.arguments[name] = value
