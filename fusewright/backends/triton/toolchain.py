"""An emitted module to a function: compiled by Triton, or handed to its interpreter."""

from __future__ import annotations

import functools
import hashlib
import linecache
import os
import threading
from types import ModuleType
from typing import Any

import numpy as np
import torch

from fusewright.ir.backend import Function
from fusewright.ir.errors import FusewrightError
from fusewright.ir.target import Target

_FLOATS = {"enable_fp_fusion": True, "enable_reflect_ftz": False}
"""Contract to FMAs, and keep subnormals."""
_INTERPRETER_LOCK = threading.Lock()


def _triton() -> Any:
    try:
        import triton
    except ImportError as problem:
        raise FusewrightError(
            f"The triton backend cannot import Triton ({problem}). Install Fusewright with its "
            "`triton` extra, as with `pip install '.[triton]'` in its folder."
        ) from None
    return triton


def interprets() -> bool:
    triton = _triton()
    wanted = bool(triton.knobs.runtime.interpret)
    if wanted == isinstance(triton.language.sum, triton.JITFunction):
        raise FusewrightError(
            "TRITON_INTERPRET has changed since Triton was imported. Set it before Python starts."
        )
    return wanted


def wants_large_tiles() -> bool:
    """True under the interpreter, whose time goes by the operation and hardly by the element."""
    return "TRITON_INTERPRET" in os.environ and interprets()


def _module(source: str) -> Any:
    """Triton reads a kernel's text back, which it finds in `linecache`."""
    name = f"<fusewright {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    module = ModuleType("fusewright_kernel")
    exec(compile(source, name, "exec", dont_inherit=True), module.__dict__)
    return module


def _compile(module: Any, target: Target) -> Any:
    """Compile ahead of any call, so that nothing is specialised on and no GPU is needed."""
    triton, kernel = _triton(), module.fused
    source = triton.compiler.ASTSource(kernel, {p.name: p.annotation for p in kernel.params})
    gpu = triton.backends.compiler.GPUTarget("cuda", int(target.name.removeprefix("sm")), 32)
    # Only the compiler knows how much shared memory an epilogue adds to the stages.
    for stages in range(module.STAGES, 0, -1):
        options = {"num_warps": module.WARPS, "num_stages": stages, **_FLOATS}
        compiled = triton.compile(source, gpu, options)
        if compiled.metadata.shared <= target.shared_memory:
            return compiled
    raise FusewrightError(
        f"A kernel needs {compiled.metadata.shared} bytes of shared memory, and {target.name} has "
        f"{target.shared_memory}. Split the function in two."
    )


@functools.cache
def load(source: str, target: Target) -> Function:
    interpreted, module = interprets(), _module(source)

    def interpret(*arguments: Any) -> None:
        # Lanes past an end compute junk, which NumPy would warn of.
        with _INTERPRETER_LOCK, np.errstate(all="ignore"):
            module.fused[(module.programs(*arguments[:-1]),)](*arguments[:-2])

    if interpreted:
        return interpret

    # A compiled kernel stays with the device that it first ran on.
    unused = [_compile(module, target)]
    on_device = functools.cache(lambda _: unused.pop() if unused else _compile(module, target))

    def launch(*arguments: Any) -> None:
        kernel = on_device(torch.cuda.current_device())
        kernel[module.programs(*arguments[:-1]), 1, 1](*arguments[:-2], stream=arguments[-1])

    return launch
