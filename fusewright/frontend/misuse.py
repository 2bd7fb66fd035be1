"""Errors for PyTorch habits that tracing cannot follow. Each names what to write instead."""

from __future__ import annotations

import torch

from fusewright.ir.errors import FusewrightError

_FUNCTIONS = "where maximum minimum exp log sqrt rsqrt tanh erf sigmoid relu silu gelu cat stack"
_METHODS = "sum mean amax amin abs clamp square reshape permute transpose chunk split flatten"

_REPLACEMENTS = {
    **{
        name: f"fw.{name}(...)"
        for name in f"{_FUNCTIONS} rms_norm layer_norm logsumexp softmax".split()
    },
    **{name: f"x.{name}(...)" for name in f"{_METHODS} unflatten squeeze unsqueeze".split()},
    **dict.fromkeys(("matmul", "mm", "bmm", "einsum"), "a @ b"),
    **{name: f"x.to(torch.{name})" for name in ("bfloat16", "half", "int", "long", "bool")},
    **{
        f"{name}_": f"x.copy_(x {sign} y)"
        for name, sign in (("add", "+"), ("sub", "-"), ("mul", "*"))
    },
    "add": "a + b",
    "sub": "a - b",
    "mul": "a * b",
    "div": "a / b",
    "pow": "x ** n",
    "linear": "x @ weight.T + bias",
    "addmm": "c + a @ b",
    "max": "x.amax(...) or fw.maximum(a, b)",
    "min": "x.amin(...) or fw.minimum(a, b)",
    "masked_fill": "fw.where(mask, value, x)",
    "type_as": "x.to(other.dtype)",
    "t": "x.T",
    "dim": "x.ndim",
}


class _NoSuchAttribute(FusewrightError, AttributeError):
    """Also an AttributeError, so that `hasattr` keeps working."""


def _instead(name: str) -> str:
    if name in _REPLACEMENTS:
        return f"Write `{_REPLACEMENTS[name]}` instead."
    return "Compose it from the `fw.` functions, or do it outside the fused function."


def torch_function(name: str) -> FusewrightError:
    return FusewrightError(f"PyTorch's `{name}` cannot take a traced value. {_instead(name)}")


def no_such_attribute(name: str) -> FusewrightError:
    if name in ("item", "tolist", "numpy"):
        return no_data()
    return _NoSuchAttribute(f"A traced value has no `.{name}`. {_instead(name)}")


def control_flow() -> FusewrightError:
    return FusewrightError(
        "Python cannot branch on a traced value: it has no data until the kernel runs. Choose with "
        "`fw.where(condition, a, b)`, and combine conditions with `&`, `|` and `~`. Float "
        "arguments are traced too; pass an int or a bool to decide while compiling."
    )


def no_data() -> FusewrightError:
    return FusewrightError(
        "A traced value cannot become a Python number: it has no data until the kernel runs. "
        "Compute on it with operators and the `fw.` functions, such as `fw.sqrt` for `math.sqrt`."
    )


def not_an_operand(value: object) -> FusewrightError:
    if isinstance(value, torch.Tensor):
        return FusewrightError(
            f"A torch.Tensor of shape {tuple(value.shape)} is used here, but is not an argument of "
            "a fused function. Pass it as one. For indices, use `fw.arange`."
        )
    return FusewrightError(
        f"Cannot compute with a {type(value).__name__}. Use a traced tensor or a Python number."
    )


def leaked() -> FusewrightError:
    return FusewrightError(
        "This uses a traced value left over from another call. Return it from that function, and "
        "pass the result in as an argument."
    )
