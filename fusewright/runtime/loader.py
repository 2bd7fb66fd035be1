"""Shared libraries to functions, and devices to targets."""

from __future__ import annotations

import ctypes
import functools
from pathlib import Path

import torch

from fusewright.ir.errors import FusewrightError
from fusewright.runtime.launcher import Function

_CUDART = "libcudart.so.13"


@functools.cache
def _cuda_runtime() -> ctypes.CDLL:
    """Kernels leave the CUDA runtime's symbols undefined, and find them in the global scope."""
    wheel = Path(torch.__file__).parent.parent / "nvidia" / "cu13" / "lib" / _CUDART
    try:
        return ctypes.CDLL(str(wheel) if wheel.exists() else _CUDART, mode=ctypes.RTLD_GLOBAL)
    except OSError as problem:
        raise FusewrightError(
            f"Kernels need {_CUDART}, which is not installed. Use a CUDA 13 build of PyTorch."
        ) from problem


@functools.cache
def load_function(library: Path) -> Function:
    # Importing this asks the driver for GPUs, after which the process could no longer fork.
    import tvm_ffi

    _cuda_runtime()
    function: Function = tvm_ffi.load_module(str(library))["launch"]
    return function


def target_name(device: torch.device) -> str:
    major, minor = torch.cuda.get_device_capability(device)
    return f"sm{major}{minor}"
