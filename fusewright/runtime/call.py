"""A Python call, with its arguments bound to their names and checked to be of kinds we take."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fusewright.ir.errors import FusewrightError
from fusewright.ir.interface import Slot
from fusewright.pytrees import PytreeNode, leaves, map_arguments, parts_of, with_parts
from fusewright.runtime.transforms import reject_transformed
from fusewright.torch_types import is_constant


def _placeholders(given: list[Any], shared: set[int]) -> list[Any]:
    """Each argument, with a `Slot` that holds its position in place of each value.

    Parts of arguments are appended to `given`, and the positions of shared ones added to `shared`.
    """
    count, places = len(given), {}
    for position, value in enumerate(given):
        if (parts := parts_of(value)) is not None:
            places[position] = {key: len(given) + i for i, key in enumerate(parts)}
            given += parts.values()
            if isinstance(value, PytreeNode):
                shared.update(
                    at for key, at in places[position].items() if key in value.shared_parts
                )

    slots: list[Any] = [Slot("argument", position) for position in range(len(given))]
    for position, inside in reversed(places.items()):
        slots[position] = with_parts(given[position], {k: slots[at] for k, at in inside.items()})
    return slots[:count]


class Call:
    def __init__(
        self,
        name: str,
        signature: inspect.Signature,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        given = [*args, *kwargs.values()]
        shared: set[int] = set()
        slots = _placeholders(given, shared)
        try:
            self.bound = signature.bind(
                *slots[: len(args)], **dict(zip(kwargs, slots[len(args) :], strict=True))
            )
        except TypeError as problem:
            raise FusewrightError(f"Bad call of {name}{signature}: {problem}.") from None
        self.bound.apply_defaults()

        self.values: dict[str, Any] = {}
        self.positions: dict[str, int] = {}
        """The index of each argument in a runner's values, with `defaults` appended to those."""
        self.defaults: list[Any] = []

        def record(name: str, value: Any) -> Any:
            if isinstance(value, Slot):
                self.positions[name], value = value.key, given[value.key]
            elif isinstance(value, float | torch.Tensor):
                self.positions[name] = len(given) + len(self.defaults)
                self.defaults.append(value)
            _check_argument(name, value)
            self.values[name] = value
            # A trace keeps its constants, so it must not share a list with the caller.
            return copy.deepcopy(value) if isinstance(value, tuple | list) else value

        map_arguments(self.bound, record)
        self.tensors = {k: v for k, v in self.values.items() if isinstance(v, torch.Tensor)}
        self.shared = {name for name, position in self.positions.items() if position in shared}
        """The arguments that values outside this call also use."""

    def device(self) -> torch.device:
        devices = {tensor.device: name for name, tensor in self.tensors.items()}
        if len(devices) > 1:
            (here, this), (there, that) = sorted(
                devices.items(), key=lambda d: d[0].type != "cuda"
            )[:2]
            raise FusewrightError(
                f"`{this}` is on {here} and `{that}` is on {there}. Put all tensors on one device, "
                f"as with `{that}.to('{here}')`."
            )
        return next(iter(devices), torch.device("cpu"))

    def needing_gradients(self) -> frozenset[str]:
        tracked = (name for name, tensor in self.tensors.items() if tensor.requires_grad)
        return frozenset(tracked if torch.is_grad_enabled() else ())

    def require_memory(self) -> None:
        """Refuse a tensor subclass that only wraps other tensors, since kernels take addresses."""
        for name, tensor in self.tensors.items():
            if tensor.numel() and not tensor.data_ptr():
                raise FusewrightError(
                    f"`{name}` is a {type(tensor).__name__} with no memory of its own. Pass the "
                    "plain tensor that holds its data."
                )


def _check_argument(name: str, value: object) -> None:
    if isinstance(value, torch.Tensor):
        if hasattr(value, "to_local"):
            raise FusewrightError(
                f"`{name}` is a {type(value).__name__}, and kernels only see one device. Pass "
                f"`{name}.to_local()`, or wrap the function in `local_map`."
            )
        reject_transformed(name, value)
        if value.layout != torch.strided or value.is_nested or value.is_neg():
            raise FusewrightError(
                f"`{name}` is not a plain strided tensor. Pass a dense copy of it."
            )
    elif not all(map(is_constant, leaves(value))) or not is_constant(value):
        raise FusewrightError(
            f"`{name}` is a {type(value).__name__}. Pass tensors, floats, ints, bools, strings, "
            "None and dtypes, alone or in tuples, lists and dicts."
        )
