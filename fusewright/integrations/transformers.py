"""A fused layer of experts for the `transformers` library, behind its `ExpertsInterface`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fusewright.driver.fused import library_op
from fusewright.driver.quantized import grouped_matmul
from fusewright.frontend.grouping import sort_by_group
from fusewright.frontend.library import gelu, group_of_row, relu, sigmoid, silu, where
from fusewright.ir.errors import FusewrightError

__all__ = ["register"]

_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "SiLU": silu,
    "SiLUActivation": silu,
    "GELUActivation": gelu,
    "GELUTanh": lambda x: gelu(x, "tanh"),
    "ReLUSquaredActivation": lambda x: relu(x).square(),
}
"""By the class of a module's `act_fn`."""


def _activated(y: Any, kind: str, activation: str, alpha: Any, limit: Any) -> Any:
    if kind == "clamped":
        gate, up = y[:, 0::2].clamp(max=limit), y[:, 1::2].clamp(-limit, limit)
        return gate * sigmoid(alpha * gate) * (up + 1)
    if kind == "ungated":
        return _ACTIVATIONS[activation](y)
    gate, up = y.chunk(2, dim=-1)
    return _ACTIVATIONS[activation](gate) * up


@library_op
def _experts(
    x: Any, ids: Any, routing: Any, up: Any, down: Any, up_bias: Any, down_bias: Any, *gate: Any
) -> Any:
    """The weights are (E, K, N), and `gate` is the arguments of `_activated`."""
    count, k = int(up.shape[0]), int(ids.shape[1])
    order, place, offsets = sort_by_group(ids, count)

    def project(rows: Any, weight: Any, bias: Any) -> Any:
        y = grouped_matmul(rows, weight, offsets)
        return y if bias is None else y + bias[group_of_row(offsets, rows.shape[0])]

    hidden = _activated(project(x[order // k], up, up_bias), *gate)
    y = project(hidden.to(x.dtype), down, down_bias).to(x.dtype)
    # Under expert parallelism, an id past the last stands for an expert on another device.
    routing = where(ids < count, routing, 0.0)
    return (y[place] * routing[..., None]).sum(1).to(x.dtype)


def _gate_of(module: Any) -> tuple[Any, ...]:
    """The arguments of `_activated`. A gate is known by its function, which a model may replace."""
    function = getattr(module._apply_gate, "__qualname__", None)
    activation = type(getattr(module, "act_fn", None)).__name__
    if not getattr(module, "has_post_expert_norm", False):
        if function == "GptOssExperts._apply_gate":
            return "clamped", "", float(module.alpha), float(module.limit)
        if activation in _ACTIVATIONS and not module.has_gate:
            return "ungated", activation, None, None
        if activation in _ACTIVATIONS and function == "_default_apply_gate":
            return "halves", activation, None, None
    raise FusewrightError(
        f"{type(module).__name__} has an activation, a gate or a norm that this integration does "
        "not know. Choose another experts implementation, or write the layer as the cookbook does."
    )


def _forward(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> Any:
    names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    weights = [getattr(module, name) for name in names]
    if not module.is_transposed:
        weights = [weight.mT for weight in weights]
    biases = [getattr(module, f"{name}_bias") if module.has_bias else None for name in names]
    return _experts(hidden_states, top_k_index, top_k_weights, *weights, *biases, *_gate_of(module))


def register() -> None:
    """From now on, a model with 16-bit weights takes `experts_implementation="fusewright"`."""
    # Fusewright does not depend on transformers, so only this call imports it.
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register("fusewright", _forward)
