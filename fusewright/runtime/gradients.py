"""There is no backward pass. Results stay in autograd's graph, so asking for one is an error."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from fusewright.ir.errors import FusewrightError


@torch.library.custom_op("fusewright::no_gradient", mutates_args=())
def _no_gradient(name: str, gradient: torch.Tensor) -> torch.Tensor:
    """An op, so that `torch.compile` can trace a backward pass that only fails if it is run."""
    raise FusewrightError(
        f"The fused function `{name}` has no backward pass. Call it under `torch.no_grad()`, or "
        "pass it detached tensors."
    )


@_no_gradient.register_fake
def _(name: str, gradient: torch.Tensor) -> torch.Tensor:
    return gradient.new_empty((), dtype=torch.float32)


class _DependsOn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, name: str, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.name, ctx.types = name, [(t.shape, t.dtype) for t in (output, *inputs)]
        ctx.mark_dirty(output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        never = _no_gradient(ctx.name, gradient)
        own, *others = (never.to(dtype).expand(shape) for shape, dtype in ctx.types)
        return own, None, *others


def _base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def stays_leaf(output: torch.Tensor) -> bool:
    """Whether `output` cannot join autograd's graph, being an integer or a written parameter."""
    base = _base(output)
    return not base.is_floating_point() or (base.is_leaf and base.requires_grad)


def forbid_backward(
    name: str, inputs: Sequence[torch.Tensor], outputs: Iterable[torch.Tensor]
) -> None:
    """Make a backward pass from `outputs` to `inputs`, which require gradients, an error."""
    for output in outputs:
        if not stays_leaf(output):
            _DependsOn.apply(_base(output), name, *inputs)  # type: ignore[no-untyped-call]
