"""The pass that puts a call of `fusewright::region` in the place of each region that lowers."""

from __future__ import annotations

import operator
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.utils._python_dispatch import _disable_current_modes

from fusewright import __version__
from fusewright.driver.fused import Fused
from fusewright.driver.lowered import Lowered
from fusewright.integrations.inductor import attention, region
from fusewright.integrations.inductor.encoding import Encoded, inverse
from fusewright.integrations.inductor.gathers import copy_work_for_gathers
from fusewright.integrations.inductor.masks import key_ranges, merge_masks
from fusewright.integrations.inductor.nodes import aten, device_of, prims, value
from fusewright.integrations.inductor.partition import Partition
from fusewright.ir.errors import FusewrightError
from fusewright.ir.kernels import AttentionKernel
from fusewright.runtime.custom_op import size_hint
from fusewright.runtime.loader import target_name


def _summary(nodes: Iterable[Node]) -> str:
    """The operators that give tensors, with their counts."""
    names = Counter(
        x.target.overloadpacket.__name__ if isinstance(x.target, torch._ops.OpOverload) else x.name
        for x in nodes
    )
    return ", ".join(f"{count} {name}" for name, count in names.most_common())


def _computes(node: Node) -> bool:
    gives_tensors = isinstance(value(node), torch.Tensor | tuple | list)
    return node.op == "call_function" and node.target is not operator.getitem and gives_tensors


@dataclass
class Report:
    taken: Counter[str] = field(default_factory=Counter)
    """How often each kind of region was taken."""
    left: dict[str, list[Node]] = field(default_factory=dict)
    """The nodes that stay with Inductor, by reason."""

    def __str__(self) -> str:
        taken = [f"  {count} x {what}" for what, count in self.taken.items()]
        left = [f"  {_summary(nodes)}: {why}" for why, nodes in self.left.items()]
        none = ["  nothing"]
        return "\n".join(["taken:", *(taken or none), "left to Inductor:", *(left or none)])


def _function(encoded: Encoded) -> Fused:
    if (fused := region.from_text(encoded.text).fused) is None:
        raise FusewrightError("It failed when it last ran.")
    return fused


def _lowered(encoded: Encoded) -> Lowered | str:
    fused, device = _function(encoded), encoded.device
    inputs = region.with_sizes(encoded.examples(), [size_hint(value(x)) for x in encoded.sizes])
    with warnings.catch_warnings():
        # A symbolic axis that the trace fixes would compile again for each size.
        warnings.filterwarnings("error", "`dynamic=` names")
        lowered = fused.lower(
            *inputs, target=target_name(device) if device.type == "cuda" else None
        )
    if len(lowered._graph.results) < len(encoded.outputs):
        raise FusewrightError("Two of its results would be one tensor.")
    if not encoded.attends:
        return lowered
    if not any(isinstance(kernel, AttentionKernel) for kernel in lowered._program.kernels):
        return "here our attention would store its scores"
    if lowered._context.backend.name != "cute":
        return "our attention is only known to be faster in the CuTe backend"
    return lowered


def _built(encoded: Encoded, lowered: Lowered) -> Lowered:
    _function(encoded)._build(lowered)
    return lowered


def _attempt(step: Callable[..., Lowered | str], *given: Encoded | Lowered) -> Lowered | str:
    try:
        return step(*given)
    except Exception as problem:  # Not even a bug of ours may fail the model.
        reason = f"its region cannot be lowered: {getattr(problem, 'message', repr(problem))}"
        region.log.warning("Part of the model stays with Inductor, since %s", reason)
        return reason


def _outcomes(regions: Sequence[Encoded]) -> list[Lowered | str]:
    """Each region's kernels, or why it has none.

    For a GPU they are also built, so that a failure to build is known in time. Each build goes on
    while later regions are lowered.
    """
    keys = [f"{encoded.text}{encoded.examples()}{encoded.device}" for encoded in regions]
    found: dict[str, Lowered | str] = {}
    builds = {}
    with ThreadPoolExecutor() as threads:
        for key, encoded in dict(zip(keys, regions, strict=True)).items():
            found[key] = outcome = _attempt(_lowered, encoded)
            if isinstance(outcome, Lowered) and encoded.device.type == "cuda":
                builds[key] = threads.submit(_attempt, _built, encoded, outcome)
        found |= {key: build.result() for key, build in builds.items()}
    return [found[key] for key in keys]


def _replace(graph: Graph, encoded: Encoded, replaced: Mapping[Node, Node]) -> dict[Node, Node]:
    """Returns the node that now stands for each output. `replaced` has those of other regions."""
    device, results = encoded.device, {}

    def add(op: Any, *args: Any) -> Node:
        node = graph.call_function(op, args)
        with value(next(iter(encoded.tensors))).fake_mode:
            node.meta["val"] = op(*map_arg(args, value))
        return node

    def given(x: Node, order: Sequence[int] | None) -> Node:
        x = x if device_of(x) == device else add(prims.device_put.default, x, device, True)
        return add(aten.permute.default, x, list(order)) if order else x

    with graph.inserting_before(max(encoded.members).next):
        tensors = [given(replaced.get(x, x), order) for x, order in encoded.tensors.items()]
        call = add(region.OPERATOR, tensors, encoded.sizes, encoded.text)
        for number, (output, order) in enumerate(encoded.outputs.items()):
            result = add(operator.getitem, call, number)
            if order:
                result = add(aten.permute.default, result, inverse(order))
            output.replace_all_uses_with(result)
            results[output] = result
    return results


class TakeRegions(CustomGraphPass):
    def __init__(self, reassociate: bool, report: Report | None = None) -> None:
        self.reassociate, self.report = reassociate, report

    def uuid(self) -> bytes:
        """Inductor's caches are keyed by this."""
        sources = tuple(sorted(map(str, Path(__file__).parent.glob("*.py"))))
        return get_hash_for_files(sources, f"{__version__} {self.reassociate}")

    def __call__(self, graph: Graph) -> None:
        report, regions = self.report or Report(), []
        with _disable_current_modes():
            merge_masks(graph)
            partition = Partition(graph, copy_work_for_gathers(graph))
            left = partition.left()
            ranges = key_ranges(node for members in partition.regions() for node in members)
            for members in partition.regions():
                if sum(map(_computes, members)) > 1 or attention.is_among(members):
                    regions.append(Encoded(members, partition.is_free, ranges, self.reassociate))
                else:
                    left |= dict.fromkeys(members, "there is nothing to fuse it with")
            outcomes = _outcomes(regions)

        replaced: dict[Node, Node] = {}
        for encoded, outcome in zip(regions, outcomes, strict=True):
            if isinstance(outcome, str):
                left |= dict.fromkeys(encoded.members, outcome)
            else:
                work = _summary(filter(_computes, encoded.members))
                report.taken[f"{work}; kernels: {len(outcome._program.kernels)}"] += 1
                replaced |= _replace(graph, encoded, replaced)
        stable_topological_sort(graph)
        graph.eliminate_dead_code()
        for node in filter(_computes, left):
            report.left.setdefault(left[node], []).append(node)
