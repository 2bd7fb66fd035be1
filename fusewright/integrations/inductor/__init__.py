"""`torch.compile(model, backend="fusewright")`: Inductor, with some regions given to us.

A pass runs on Inductor's functional ATen graph, before its own. `nodes` says what each node is to
us, and `attention` does so for PyTorch's attention kernels. `padding`, `masks` and `gathers`
prepare the graph. `partition` groups nodes into regions, `encoding` writes a region as text,
`rewrite` puts a call in its place, and `region` is the operator that runs that text.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._inductor import list_mode_options
from torch._inductor.compile_fx import compile_fx
from torch.fx import GraphModule

from fusewright.integrations.inductor.attention import spread_masks_over_keys
from fusewright.integrations.inductor.padding import DropIdlePadding
from fusewright.integrations.inductor.rewrite import Report, TakeRegions

__all__ = ["backend", "explain"]

_KEEP_ROUNDINGS = "emulate_precision_casts"
_UNPADDED = {"joint_custom_post_pass": DropIdlePadding()}


def backend(
    graph: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """What the name "fusewright" stands for. All options but `reassociate` are Inductor's."""
    settings = {name.replace("-", "_"): value for name, value in (options or {}).items()}
    reassociate = bool(settings.pop("reassociate", False))
    patches = {
        _KEEP_ROUNDINGS: not reassociate,
        **list_mode_options(mode or "default"),
        **_UNPADDED,
        **settings,
        "post_grad_custom_pre_pass": TakeRegions(reassociate),
    }
    spread_masks_over_keys(graph)
    return compile_fx(graph, inputs, config_patches=patches)


def without_codegen(take: TakeRegions) -> Callable[..., Any]:
    """A backend that runs eagerly whatever `take` leaves, and uses none of PyTorch's caches."""

    def finish(graph: GraphModule, inputs: Sequence[Any], **_: object) -> Any:
        take(graph.graph)
        graph.recompile()
        return make_boxed_func(graph.forward)

    patches = {_KEEP_ROUNDINGS: not take.reassociate, "fx_graph_cache": False, **_UNPADDED}
    return lambda graph, inputs: compile_fx(graph, inputs, finish, patches)


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """Call `model` once, and say which regions the backend takes and why it leaves the rest.

    Like `torch._dynamo.explain`, this drops what `torch.compile` has compiled in this process.
    """
    report = Report()
    torch.compiler.reset()
    torch.compile(model, backend=without_codegen(TakeRegions(False, report)))(*args, **kwargs)
    return str(report)
