"""The operator `fusewright::region`, which runs a list of ATen operators as one fused function.

The list is an argument, as text. So the operator exists from import on, and Inductor's cached code
runs in a process in which no pass has.
"""

from __future__ import annotations

import functools
import inspect
import json
import logging
import operator
from collections.abc import Sequence
from typing import Any

import torch

from fusewright.driver.fused import Fused
from fusewright.driver.traced import Options
from fusewright.ir.errors import FusewrightError
from fusewright.ir.invalid import InvalidIR

log = logging.getLogger("fusewright")


class Region:
    """A function of tensors, plain or traced. Its text is JSON, which `encoding` writes.

    `dynamic` has the symbolic axes of each input, and `equal` the pairs of them that have one size.
    Each of the `steps` is an operator with its arguments and keywords, and adds a value to the
    inputs. `results` refers to some of those values.
    """

    def __init__(self, text: str) -> None:
        parts = json.loads(text)
        self.dynamic, self.steps, self.results = parts["dynamic"], parts["steps"], parts["results"]
        self.equal = parts["equal"]
        names = [f"x{number}" for number in range(len(self.dynamic))]
        self.__name__ = "region"
        self.__signature__ = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
        )
        dynamic = dict(zip(names, self.dynamic, strict=True))
        options = Options(dynamic=dynamic, quiet=True, reassociate=parts["reassociate"])
        self.fused: Fused | None = Fused(self, options)
        """None once it has failed."""

    def __call__(self, *inputs: Any) -> list[Any]:
        values = list(inputs)
        for x, symbolic in zip(inputs, self.dynamic, strict=True):
            for axis in set(range(x.ndim)).difference(symbolic):
                int(x.shape[axis])  # What is static for Dynamo needs no variants for other sizes.

        def decoded(argument: Any) -> Any:
            match argument:
                case {"value": number}:
                    return values[number]
                case {"size": [number, axis]}:
                    return values[number].shape[axis]
                case {"torch": "device"}:
                    return inputs[0].device
                case {"torch": name}:
                    return getattr(torch, name)
                case list():
                    return [decoded(item) for item in argument]
            return argument

        for pair in self.equal:
            operator.eq(*decoded(pair))  # Comparing traced sizes makes them one symbol.
        for name, args, kwargs in self.steps:
            op = operator.getitem if name == "getitem" else operator.attrgetter(name)(torch.ops)
            values.append(op(*decoded(args), **{k: decoded(v) for k, v in kwargs.items()}))
        return [decoded(result) for result in self.results]

    def run_eagerly(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [x.clone(memory_format=torch.contiguous_format) for x in self(*inputs)]


from_text = functools.cache(Region)


def with_sizes(tensors: Sequence[torch.Tensor], sizes: Sequence[Any]) -> list[torch.Tensor]:
    """A region's inputs. A size reaches a fused function as the length of an empty tensor."""
    return [*tensors, *(tensors[0].new_empty(size, 0, dtype=torch.uint8) for size in sizes)]


def _run(tensors: Sequence[torch.Tensor], sizes: Sequence[int], text: str) -> list[torch.Tensor]:
    region, inputs = from_text(text), with_sizes(tensors, sizes)
    if region.fused:
        try:
            results: list[torch.Tensor] = region.fused(*inputs)
            return results
        except (FusewrightError, InvalidIR) as problem:
            log.warning("A region of the model runs in eager PyTorch from now on: %s", problem)
            region.fused = None
    return region.run_eagerly(inputs)


def _fake(tensors: Sequence[torch.Tensor], sizes: Sequence[Any], text: str) -> list[torch.Tensor]:
    return from_text(text).run_eagerly(with_sizes(tensors, sizes))


# `custom_op` would add tens of microseconds to each call, for autograd and checks of aliasing.
torch.library.define(
    "fusewright::region", "(Tensor[] tensors, SymInt[] sizes, str text) -> Tensor[]"
)
torch.library.impl("fusewright::region", ("cpu", "cuda"), _run)
torch.library.register_fake("fusewright::region", _fake)

OPERATOR = torch.ops.fusewright.region.default
