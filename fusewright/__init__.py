"""Fusewright: write the maths of a fused op as a Python function, and get fast GPU kernels."""

from fusewright.driver.fused import fuse
from fusewright.frontend.library import (
    arange,
    cat,
    erf,
    exp,
    gelu,
    layer_norm,
    log,
    logsumexp,
    maximum,
    minimum,
    relu,
    rms_norm,
    rope,
    rsqrt,
    sigmoid,
    silu,
    softcap,
    sqrt,
    stack,
    tanh,
    where,
)
from fusewright.ir.errors import FusewrightError
from fusewright.runtime.compiled import load

__version__ = "0.1.0"

__all__ = [
    "FusewrightError",
    "arange",
    "cat",
    "erf",
    "exp",
    "fuse",
    "gelu",
    "layer_norm",
    "load",
    "log",
    "logsumexp",
    "maximum",
    "minimum",
    "relu",
    "rms_norm",
    "rope",
    "rsqrt",
    "sigmoid",
    "silu",
    "softcap",
    "sqrt",
    "stack",
    "tanh",
    "where",
]
