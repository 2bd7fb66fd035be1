"""PyTorch's types and tensors in our terms."""

from __future__ import annotations

import torch

from fusewright.ir.dtypes import DTYPES, DType
from fusewright.ir.errors import FusewrightError
from fusewright.pytrees import PytreeNode

TO_TORCH: dict[DType, torch.dtype] = {t: getattr(torch, t.torch_name) for t in DTYPES.values()}
_FROM_TORCH = {theirs: ours for ours, theirs in TO_TORCH.items()}


def from_torch(dtype: object, what: str) -> DType:
    if not isinstance(dtype, torch.dtype) or dtype not in _FROM_TORCH:
        names = ", ".join(t.torch_name for t in TO_TORCH)
        raise FusewrightError(f"{what} is {dtype}, which kernels cannot hold. Use one of {names}.")
    return _FROM_TORCH[dtype]


def is_constant(value: object) -> bool:
    """Whether `value` is plain data that a trace can depend on and a bundle can record."""
    if isinstance(value, tuple | list):
        return all(map(is_constant, value))
    if isinstance(value, PytreeNode):
        return value.constant
    return value is None or isinstance(value, int | float | str | torch.dtype)


def major_axis(tensor: torch.Tensor) -> int:
    """The axis whose elements are adjacent, or -1 if that is the last axis or there is none."""
    adjacent = [a for a in range(tensor.ndim) if tensor.stride(a) == 1 and tensor.shape[a] > 1]
    return -1 if not adjacent or tensor.stride(-1) == 1 or tensor.shape[-1] == 1 else adjacent[-1]
