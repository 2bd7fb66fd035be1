"""A call as a node of autograd's graph. Where it has no gradient, asking for one is an error."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch._prims_common import make_contiguous_strides_for

from fusewright.ir.errors import FusewrightError
from fusewright.ir.interface import Slot
from fusewright.ir.kernels import ALIGNMENT


@torch.library.custom_op("fusewright::no_gradient", mutates_args=())
def _no_gradient(message: str, gradient: torch.Tensor) -> torch.Tensor:
    """An op, so that `torch.compile` can trace a backward pass that only fails if it is run."""
    raise FusewrightError(message)


@_no_gradient.register_fake
def _(message: str, gradient: torch.Tensor) -> torch.Tensor:
    return gradient.new_empty((), dtype=torch.float32)


class _Forbidden(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, message: str, *inputs: torch.Tensor) -> Any:
        ctx.message, ctx.types = message, [(t.shape, t.dtype) for t in (output, *inputs)]
        ctx.mark_dirty(output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        never = _no_gradient(ctx.message, gradient)
        own, *others = (never.to(dtype).expand(shape) for shape, dtype in ctx.types)
        return own, None, *others


def _base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def _stays_leaf(output: torch.Tensor) -> bool:
    """Whether `output` cannot join autograd's graph, being an integer or a written parameter."""
    base = _base(output)
    return not base.is_floating_point() or (base.is_leaf and base.requires_grad)


def _rebase(tensor: torch.Tensor, link: Callable[[torch.Tensor], Any], is_traced: bool) -> None:
    """Have `link` change a tensor's history. A traced graph only sees that if an op writes it."""
    if _stays_leaf(tensor):
        return
    if is_traced:
        link(copy := tensor.detach().clone())
        tensor.copy_(copy)
    else:
        link(tensor)


def forbid_backward(
    message: str,
    inputs: Sequence[torch.Tensor],
    outputs: Iterable[torch.Tensor],
    *,
    is_traced: bool = False,
) -> None:
    """Make a backward pass from `outputs` to `inputs`, which require gradients, an error."""

    def link(output: torch.Tensor) -> None:
        _Forbidden.apply(_base(output), message, *inputs)  # type: ignore[no-untyped-call]

    for output in outputs:
        _rebase(output, link, is_traced)


def lacks_backward(name: str) -> str:
    return (
        f"`{name}` has no backward pass here. A bundle or a compiled object never has one. Nor has "
        "a fused function that first gets these gradients after `fw.freeze()` or while a CUDA "
        "graph is captured. For inference, call it under `torch.no_grad()`."
    )


@dataclass(frozen=True)
class Passes:
    """The forward and the backward pass of one kind of call."""

    name: str
    arguments: Sequence[str]
    result_count: int
    forward: Callable[..., Sequence[torch.Tensor]]
    """Takes the arguments, and returns the results and then what only `backward` needs."""
    backward: Callable[[tuple[Slot, ...], bool], tuple[Callable[..., Any], Sequence[str]]]
    """For some outputs: a function of `saved` and their cotangents, and its gradients' names.

    Given True, that function may overwrite or free what is `private`.
    """
    saved: Sequence[Slot]
    """The first is an empty tensor, whose shape has the sizes of the call."""
    private: Container[Slot]
    pitches: Mapping[Slot, int]
    """For the private values whose rows are padded, the elements from one row to the next."""
    differentiable: Sequence[Slot]
    refusals: Mapping[Slot, str]

    @cached_property
    def written(self) -> list[Slot]:
        return [output for output in self.differentiable if output.kind == "argument"]

    def apply(self, values: Sequence[Any], *, is_traced: bool = False) -> Sequence[torch.Tensor]:
        """The results, for the value of each of `arguments`."""
        outputs = _Call.apply(self, *values)  # type: ignore[no-untyped-call]
        results, sizes = outputs[: self.result_count], outputs[self.result_count]
        given = dict(zip(self.arguments, values, strict=True))
        for output, token in zip(self.written, outputs[self.result_count + 1 :], strict=True):
            _rebase(given[output.key], lambda t, token=token: _Written.apply(t, token), is_traced)  # type: ignore[no-untyped-call, misc]
        for output, reason in self.refusals.items():
            is_result = output.kind == "result"
            forbid_backward(
                f"A result of `{self.name}` has no backward pass, since {reason}.",
                [sizes],
                [results[output.key] if is_result else given[output.key]],
                is_traced=is_traced and not is_result,
            )
        return results  # type: ignore[no-any-return]


def _is_laid_out(x: torch.Tensor, pitch: int | None) -> bool:
    """Whether it has the layout that it was saved in. A hook may have given it any other."""
    if type(x) is not torch.Tensor or x.data_ptr() % ALIGNMENT:
        return False
    if pitch is None:
        return x.is_contiguous()
    shape = *x.shape[:-1], pitch
    room = x.untyped_storage().nbytes() // x.itemsize - x.storage_offset()
    return room >= math.prod(shape) and x.stride() == make_contiguous_strides_for(shape)


def _may_overwrite(passes: Passes, saved: Sequence[Any]) -> bool:
    """Whether autograd frees the private values after this pass, and the kernels can take them."""
    is_traced = torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0
    if is_traced or torch._C._autograd._get_current_graph_task_keep_graph():
        return False
    own = ((x, at) for x, at in zip(saved, passes.saved, strict=True) if at in passes.private)
    return all(_is_laid_out(x, passes.pitches.get(at)) for x, at in own)


class _Call(torch.autograd.Function):
    """Its outputs are the results, the tensor of sizes, and a token for each written argument."""

    @staticmethod
    def forward(ctx: Any, passes: Passes, *values: Any) -> tuple[torch.Tensor, ...]:
        made, given = passes.forward(*values), dict(zip(passes.arguments, values, strict=True))
        saved = [made[s.key] if s.kind == "result" else given[s.key] for s in passes.saved]
        ctx.save_for_backward(*filter(torch.is_tensor, saved))
        ctx.passes, ctx.floats = passes, [None if torch.is_tensor(x) else x for x in saved]
        ctx.set_materialize_grads(False)
        results = made[: passes.result_count]
        ctx.mark_non_differentiable(
            *(t for n, t in enumerate(results) if Slot("result", n) not in passes.differentiable)
        )
        written = (given[output.key] for output in passes.written)
        return *results, saved[0], *(t.new_empty_strided(t.shape, [0] * t.ndim) for t in written)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        passes, tensors = ctx.passes, iter(ctx.saved_tensors)
        saved = [next(tensors) if number is None else number for number in ctx.floats]
        outputs = [*(Slot("result", n) for n in range(passes.result_count)), None, *passes.written]
        given = {
            output: cotangent
            for output, cotangent in zip(outputs, cotangents, strict=True)
            if cotangent is not None and output in passes.differentiable
        }
        function, names = passes.backward(tuple(given), _may_overwrite(passes, saved))
        with torch.no_grad():
            gradients = function(*saved, *given.values())
        if torch.is_grad_enabled():
            message = f"`{passes.name}` has no second derivative. Leave out `create_graph=True`."
            made = (t for t in gradients if not any(t is each for each in given.values()))
            forbid_backward(message, [saved[0], *given.values()], made)
        return None, *map(dict(zip(names, gradients, strict=True)).get, passes.arguments)


class _Written(torch.autograd.Function):
    """Sends the gradient of a written argument to its token, and so to the call that wrote it.

    The call itself cannot take the argument as an output: PyTorch allows a function that writes
    to a view no other output.
    """

    @staticmethod
    def forward(ctx: Any, argument: torch.Tensor, token: torch.Tensor) -> torch.Tensor:
        ctx.is_view = argument._base is not None
        ctx.mark_dirty(argument)
        return argument

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor]:
        # The rest of a view's base keeps its gradient only if the view's own share is a tensor.
        return gradient.new_zeros(()).expand_as(gradient) if ctx.is_view else None, gradient
