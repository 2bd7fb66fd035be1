"""PyTorch's tracers and transforms see its own operators, and cannot see a kernel launch."""

from __future__ import annotations

import torch
from torch._C import _functorch, _TorchDispatchModeKey
from torch.autograd import forward_ad

from fusewright.ir.errors import FusewrightError


def wants_custom_op() -> bool:
    """True under `make_fx`, `torch.export` and fake tensors, which need an operator to record."""
    keys = _TorchDispatchModeKey.PROXY, _TorchDispatchModeKey.FAKE
    return any(torch._C._get_dispatch_mode(key) is not None for key in keys)


def reject_transformed(name: str, tensor: torch.Tensor) -> None:
    """Raise if a transform would lose track of the argument `name` in a kernel."""
    if _functorch.is_batchedtensor(tensor):
        raise FusewrightError(
            f"`{name}` is batched by `vmap`, which fused functions do not support. Pass the whole "
            "batch, as a leading axis."
        )
    if _functorch.is_functorch_wrapped_tensor(tensor):
        raise FusewrightError(
            f"`{name}` comes from a `torch.func` transform, such as `grad` or `jvp`, which fused "
            "functions do not support. Call the function outside it."
        )
    if forward_ad.unpack_dual(tensor).tangent is not None:
        raise FusewrightError(
            f"`{name}` has a tangent, and fused functions have no forward-mode derivative. "
            f"Pass `{name}.detach()`."
        )
    if torch._C._get_tracing_state():
        raise FusewrightError(
            "`torch.jit.trace` cannot record a fused function. Use `torch.compile` or "
            "`torch.export`."
        )
