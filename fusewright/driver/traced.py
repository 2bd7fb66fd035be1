"""One Graph with its interface: the kernels that it has for each target, and how a call runs it."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fusewright.backends.reference import run_graph
from fusewright.backends.released import templates_of
from fusewright.driver.lowered import Lowered
from fusewright.driver.registry import REFERENCE, backend_for
from fusewright.ir.errors import FusewrightError
from fusewright.ir.graph import Graph
from fusewright.ir.interface import Interface, Slot
from fusewright.ir.kernels import argument_buffer
from fusewright.ir.printer import format_graph
from fusewright.ir.target import find_target
from fusewright.passes.context import Context
from fusewright.passes.fusion import result_buffers
from fusewright.runtime.call import Call
from fusewright.runtime.compiled import Compiled
from fusewright.runtime.dispatch import Dispatcher, Runner
from fusewright.runtime.guards import require_match
from fusewright.runtime.loader import target_name
from fusewright.runtime.op_registry import OpMetadata
from fusewright.runtime.overlap import overlap_check
from fusewright.runtime.results import return_builder

FROZEN = threading.Event()


@dataclass(frozen=True)
class Options:
    batch_invariant: bool = False
    dynamic: Mapping[str, Sequence[int]] = field(default_factory=dict)
    backend: str | None = None
    pinned: Mapping[str, object] = field(default_factory=dict)
    quiet: bool = False
    """True if many specialisations are expected, so that they get no warning."""
    reassociate: bool = False
    usual_rows: int = 0


def frozen_error(name: str, why: str) -> FusewrightError:
    return FusewrightError(
        f"This call of {name} would compile after `fw.freeze()`, because {why}. Make such a call "
        "while warming up. If a size varies, name its axis in `dynamic=`."
    )


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def target_for(device: torch.device) -> str:
    return target_name(device) if device.type == "cuda" else "sm90"


@dataclass
class Traced:
    graph: Graph
    interface: Interface
    options: Options
    as_released: Callable[[], Graph] | None = None
    compiled: dict[str, Compiled] = field(default_factory=dict)
    """The kernels that have been built, by target."""
    lock: threading.Lock = field(default_factory=threading.Lock)

    def lower(self, symbols: dict[str, int], name: str) -> Lowered:
        target, options = find_target(name), self.options
        backend = backend_for(target, options.backend)
        context = Context(
            backend,
            target,
            templates_of(backend, target),
            options.batch_invariant,
            options.pinned,
            options.reassociate,
            self.interface.donated,
            options.usual_rows,
        )
        return Lowered(self.graph, self.interface, context, symbols, self.as_released)

    def op_metadata(self) -> OpMetadata:
        fingerprint = f"{self.options}\n{format_graph(self.graph)}"
        return OpMetadata(self.interface, result_buffers(self.graph), fingerprint)

    def runner(
        self, call: Call, symbols: dict[str, int], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Runner:
        """Builds the kernels for the call's device, if it is the first call there."""
        device, name = call.device(), self.interface.name
        if device.type == "cpu" and self.options.backend in (None, REFERENCE):
            return self._on_reference(call, symbols)
        with self.lock:
            if (target := target_for(device)) not in self.compiled:
                if FROZEN.is_set():
                    raise frozen_error(name, f"it has no kernels for {target} yet")
                if is_capturing(device):
                    raise FusewrightError(
                        f"{name} has no kernels for these arguments yet, and cannot get them "
                        "during CUDA graph capture. Warm up: call it once before capturing."
                    )
                self.compiled[target] = self.lower(symbols, target).compile()
        return self.compiled[target]._prepare(args, kwargs)

    def _on_reference(self, call: Call, symbols: Mapping[str, int]) -> Runner:
        graph, interface = self.graph, self.interface
        positions = {b.name: call.positions[b.name] for b in interface.arguments}
        check, defaults = overlap_check(interface.written, call), call.defaults
        finish = return_builder(interface, call, symbols)

        def run(values: Sequence[Any]) -> Any:
            values = (*values, *defaults)
            check(values)
            given = {name: values[at] for name, at in positions.items()}
            return finish(values, run_graph(graph, given, symbols))

        return run


class GraphFunction(Dispatcher):
    """A Graph as a function of its inputs, which returns a list with a leaf for each slot."""

    def __init__(
        self,
        graph: Graph,
        returns: Sequence[Slot],
        options: Options,
        donated: frozenset[str] = frozenset(),
    ) -> None:
        super().__init__()
        arguments, kind = (
            tuple(map(argument_buffer, graph.inputs)),
            inspect.Parameter.POSITIONAL_ONLY,
        )
        signature = inspect.Signature([inspect.Parameter(each.name, kind) for each in arguments])
        written = frozenset(node.attrs["name"] for node in graph.written)
        interface = Interface(
            graph.name, signature, {}, arguments, graph.guards, written, [*returns], donated
        )
        self.traced = Traced(graph, interface, options)

    def _op_metadata(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> OpMetadata:
        return self.traced.op_metadata()

    def _prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Runner:
        interface = self.traced.interface
        call = Call(interface.name, interface.signature, args, kwargs)
        return self.traced.runner(call, require_match(call, interface), args, kwargs)
