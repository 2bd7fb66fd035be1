"""Loading a kernel's shared library, and naming the target that a device is."""

from __future__ import annotations

import ctypes
import functools
import importlib
import os
from pathlib import Path
from types import ModuleType

import torch

from fusewright.ir.backend import Function
from fusewright.ir.errors import FusewrightError

_CUDART = "libcudart.so.13"
_FORK_SAFE = "PYTORCH_NVML_BASED_CUDA_CHECK"


def _import_ffi() -> ModuleType:
    """Import TVM FFI, whose look for GPUs would by default stop the process from forking."""
    chosen = _FORK_SAFE in os.environ
    os.environ.setdefault(_FORK_SAFE, "1")
    try:
        return importlib.import_module("tvm_ffi")
    finally:
        if not chosen:
            del os.environ[_FORK_SAFE]


tvm_ffi = _import_ffi()


@functools.cache
def cuda_runtime() -> ctypes.CDLL:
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
    cuda_runtime()
    function: Function = tvm_ffi.load_module(str(library))["launch"]
    return function


def target_name(device: torch.device) -> str:
    major, minor = torch.cuda.get_device_capability(device)
    return f"sm{major}{minor}"
