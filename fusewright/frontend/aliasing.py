"""Whether `reshape`, `flatten` and `contiguous` give a view or a copy.

In PyTorch the strides decide, and kernels take any strides. So a trace follows the strides of its
own call. Only if a write makes the answer visible is it kept to calls that get the same one.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

import torch

from fusewright.frontend import misuse, strides
from fusewright.frontend.mutation import Contents, Place
from fusewright.frontend.strides import Strides
from fusewright.ir import sizes
from fusewright.ir.errors import user_origin
from fusewright.ir.sizes import Shape, Size


class Choice:
    """One call that may copy. `shape` is that of the reshape, or None for `contiguous`."""

    def __init__(self, source: Place, shape: Shape | None) -> None:
        self.source, self.shape = source, shape
        self.version, self.origin = source.contents.version, user_origin()
        self.copy: Contents | None = None

    def is_view(self, given: Strides, value: strides.Value) -> bool:
        """Whether the call gives a view when `source` has the strides `given`."""
        source = [value(size) for size in self.source.node.shape]
        if self.shape is None:
            return strides.is_contiguous(source, given)
        return strides.reshaped(source, [value(size) for size in self.shape], given) is not None

    def shows(self, returned: Collection[Contents]) -> bool:
        """Whether the other answer would change what the function does."""
        contents = self.source.contents
        written = contents.version > self.version or bool(self.copy and self.copy.version)
        # A caller who gets an argument back from `contiguous` relies on its strides.
        return written or (self.shape is None and not self.source.parent and contents in returned)


def warn_of_lost_writes(choices: Sequence[Choice]) -> None:
    for choice in choices:
        if choice.copy and choice.copy.unread and choice.source.contents.is_argument:
            misuse.warn(
                "As in PyTorch, this makes a copy for these strides, so a later write to it does "
                "not reach the argument. To write there, use `.view`, or reshape the value.",
                choice.origin,
            )


class Aliasing:
    """The choices that a graph depends on. `final` gives a size in the graph's own symbols."""

    def __init__(
        self,
        choices: Sequence[Choice],
        arguments: Sequence[Contents],
        returned: Collection[Contents],
        final: Callable[[Size], Size],
    ) -> None:
        self.choices = [(c, c.source.views) for c in choices if c.shows(returned)]
        self.final = final
        # A computed value takes its order of axes from the arguments.
        computed = any(not choice.source.contents.is_argument for choice, _ in self.choices)
        self.orders = {c.initial.attrs["name"]: c.order for c in arguments if computed}

    def holds(self, tensors: Mapping[str, torch.Tensor], symbols: Mapping[str, int]) -> bool:
        """Whether PyTorch would choose alike for these arguments."""

        def value(size: Size) -> int:
            return sizes.evaluate(self.final(size), symbols)

        for name, order in self.orders.items():
            if strides.axis_order(tensors[name].shape, tensors[name].stride()) != order:
                return False
        for choice, views in self.choices:
            contents = choice.source.contents
            given: Strides
            if contents.is_argument:
                given = tensors[contents.initial.attrs["name"]].stride()
            else:
                given = strides.dense([*map(value, contents.initial.shape)], contents.order)
            for view in views:
                found = strides.through(view, given, value)
                given = strides.dense([*map(value, view.shape)]) if found is None else found
            if choice.is_view(given, value) != (choice.copy is None):
                return False
        return True
