"""`fuse`: the function that users call, and the traces and kernels that it has collected."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import pkgutil
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from fusewright.driver import exported
from fusewright.driver.benchmark_inputs import BenchmarkInputs
from fusewright.driver.lowered import Lowered
from fusewright.driver.registry import REFERENCE, device_of, find_backend
from fusewright.driver.traced import FROZEN, Options, Traced, frozen_error, is_capturing, target_for
from fusewright.driver.training import Training
from fusewright.frontend import misuse
from fusewright.frontend.active import ACTIVE
from fusewright.frontend.aliasing import Aliasing
from fusewright.frontend.dims import Dim
from fusewright.frontend.tensor import Tensor, is_real
from fusewright.frontend.trace import trace
from fusewright.ir.errors import FusewrightError
from fusewright.ir.target import TARGETS
from fusewright.pytrees import leaves
from fusewright.runtime.call import Call
from fusewright.runtime.dispatch import Dispatcher, Runner, Stale
from fusewright.runtime.guards import Mismatch, match
from fusewright.runtime.op_registry import OpMetadata
from fusewright.runtime.results import value_builder
from fusewright.torch_types import major_axis

_QUIET_SPECIALISATIONS = 8


@dataclass(kw_only=True)
class _Trace(Traced):
    aliasing: Aliasing
    example: dict[str, int]
    """The values of the symbols in the call that was traced."""
    wanted: frozenset[str]
    """The arguments that need gradients. If there are any, calls run as `training`."""
    training: Training | None

    def match(self, call: Call) -> dict[str, int]:
        """The call's symbols. Kernels take any strides, but a new major order gets a new trace."""
        symbols = match(call, self.interface)
        for buffer in self.interface.arguments:
            t, major = call.tensors.get(buffer.name), buffer.major
            if t is None or major_axis(t) == major or t.stride(major) == 1 or t.shape[major] <= 1:
                continue
            raise Mismatch(f"`{buffer.name}` has another major order")
        if not self.aliasing.holds(call.tensors, symbols):
            raise Mismatch("these strides change whether a `reshape` or `contiguous` copies")
        return symbols

    def changed_axes(self, call: Call) -> set[tuple[str, int]]:
        """The axes that this trace fixed at other sizes, if `call` has the same constants."""
        constants = self.interface.constants.items()
        if any(k in call.tensors or repr(call.values.get(k)) != repr(v) for k, v in constants):
            return set()
        return {
            (buffer.name, axis)
            for buffer in self.interface.arguments
            if (t := call.tensors.get(buffer.name)) is not None and t.ndim == len(buffer.shape)
            for axis, size in enumerate(buffer.shape)
            if isinstance(size, int) and size != t.shape[axis]
        }


def _cannot_build(device: torch.device) -> bool:
    return FROZEN.is_set() or is_capturing(device)


def _while_nothing_builds(inference: Runner, device: torch.device) -> Runner:
    """A function that was warmed up without gradients still serves calls that would record them."""

    def run(values: Sequence[Any]) -> Any:
        if not _cannot_build(device):
            raise Stale
        return inference(values)

    return run


class Fused(Dispatcher):
    """Runs generated kernels on CUDA tensors, and the reference on CPU tensors."""

    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._options = fn, options
        self._name = getattr(fn, "__name__", type(fn).__name__)
        try:
            self._signature = inspect.signature(fn)
        except ValueError:
            raise FusewrightError(
                f"`{self._name}` is built in, and has no signature. Fuse a Python function."
            ) from None
        super().__init__(self._signature)
        self._traces: list[_Trace] = []
        self._lock = threading.RLock()
        for name, axes in options.dynamic.items():
            if name not in self._signature.parameters or not isinstance(axes, list | tuple):
                raise FusewrightError(
                    f"`dynamic=` has {name!r}: {axes!r}. Map arguments of {self._name}"
                    f'{self._signature} to lists of axes, as in {{"x": [-1]}}.'
                )

    def __repr__(self) -> str:
        return f"<fused {self._name}{self._signature}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> Fused:
        """As in Python, a function is its own copy, and a method follows its object's copy."""
        fn = copy.deepcopy(self._fn, memo)
        return self if fn is self._fn else Fused(fn, self._options)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A decorated function is pickled by its name. Traces and kernels are never pickled."""
        name = getattr(self, "__qualname__", "")
        with contextlib.suppress(ImportError, AttributeError, ValueError):
            if pkgutil.resolve_name(f"{self.__module__}:{name}") is self:
                return name
        return Fused, (self._fn, self._options)

    def __get__(self, instance: object, owner: type | None = None) -> Fused:
        if instance is not None:
            raise FusewrightError(
                f"`{self._name}` is a method, and a fused function cannot take `self`. Make it a "
                "`@staticmethod`, and pass the weights as arguments."
            )
        return self

    def _known(self, call: Call, wanted: frozenset[str]) -> tuple[_Trace, dict[str, int]] | str:
        """The trace that serves the call, with the call's symbols, or why there is none."""
        why = "it has not been called yet"
        for known in (known for known in self._traces if known.wanted == wanted):
            try:
                return known, known.match(call)
            except Mismatch as reason:
                why = str(reason)
        return why

    def _trace(
        self, call: Call, wanted: frozenset[str] = frozenset(), may_compile: bool = True
    ) -> tuple[_Trace, dict[str, int]]:
        if not isinstance(why := self._known(call, wanted), str):
            return why
        if not may_compile:
            raise frozen_error(self._name, why)
        changed = {axis for known in self._traces for axis in known.changed_axes(call)}
        # A fused function that this one calls must join the trace, and not become a custom op.
        with _disable_current_modes():
            traced = trace(self._fn, call.bound, self._options.dynamic, changed, wanted)
        for name, constant in traced.interface.constants.items():
            if repr(constant) != repr(call.values[name]):
                raise FusewrightError(
                    f"{self._name} changes its argument `{name}`, and its Python code only runs "
                    f"when it is traced. Change a copy, such as `list({name})`, and return that."
                )
        found = _Trace(
            traced.graph,
            traced.interface,
            self._options,
            traced.as_released,
            aliasing=traced.aliasing,
            example=match(call, traced.interface),
            wanted=wanted,
            training=Training(traced.joint, self._options) if traced.joint else None,
        )
        self._traces.append(found)
        count = sum(known.wanted == wanted for known in self._traces)
        if count == _QUIET_SPECIALISATIONS + 1 and not self._options.quiet:
            misuse.warn(
                f"{self._name} has been specialised more than {_QUIET_SPECIALISATIONS} times, now "
                f"because {why}. Pass numbers that vary as floats, and name axes in `dynamic=`."
            )
        return found, found.example

    def lower(self, /, *args: Any, **kwargs: Any) -> Lowered:
        """Plan the kernels for arguments like these, which may be on the CPU or on "meta".

        `target=` names a GPU, and defaults to the arguments' GPU, or else to "sm90". If the
        function has a parameter `target`, the keyword goes to that unless it names a GPU.
        """
        others = {name: value for name, value in kwargs.items() if name != "target"}
        target = kwargs.get("target")
        if "target" in self._signature.parameters:
            names_gpu = isinstance(target, str) and target in TARGETS and self._binds(args, others)
        else:
            names_gpu = isinstance(target, str | None)
        if self._binds(args, kwargs) and not names_gpu:
            return self._lower_call(args, kwargs, None)
        return self._lower_call(args, others, target)

    def _binds(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError:
            return False
        return True

    def _lower_call(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], target: str | None
    ) -> Lowered:
        call = Call(self._name, self._signature, args, kwargs)
        if target is None:
            target = target_for(call.device())
        with self._lock:
            found, symbols = self._trace(call)
            lowered = found.lower(symbols, target)
        if wanted := call.needing_gradients():
            lowered._explain_training = functools.partial(self._explain, call, wanted, target)
        return lowered

    def _build(self, lowered: Lowered) -> None:
        """Build what `lower` planned, and keep it, so that no call has to plan it again."""
        (found,) = (known for known in self._traces if known.graph is lowered._graph)
        found.compiled[lowered._context.target.name] = lowered.compile()

    def _explain(self, call: Call, wanted: frozenset[str], target: str) -> str:
        with self._lock:
            found, symbols = self._trace(call, wanted)
        assert found.training is not None
        return found.training.explain(symbols, target)

    def tune(self, /, *args: Any, **kwargs: Any) -> str:
        """Time candidate schedules on copies of these CUDA tensors, and return a report.

        The fastest are recorded beside the cache, for this GPU and about this many rows.
        """
        device = Call(self._name, self._signature, args, kwargs).device()
        if device.type != "cuda":
            raise FusewrightError(
                f"Tuning times kernels on a GPU, and the tensors are on {device}. Move them there, "
                "or use `.lower(...).compile_candidates()` to build for a machine that has one."
            )
        with self._lock, torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():
                raise FusewrightError("Tuning cannot run during CUDA graph capture. Tune first.")
            tuner = self._lower_call(args, kwargs, None)._tuner()
            report = tuner.run(torch.cuda.get_device_name(), BenchmarkInputs(args, kwargs))
            self._runners.clear()
            for known in self._traces:
                for target in known.compiled:
                    known.compiled[target] = known.lower(known.example, target).compile()
        return report

    def _op_metadata(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> OpMetadata:
        call = Call(self._name, self._signature, args, kwargs)
        with self._lock:
            found, _ = self._trace(call, call.needing_gradients())
        passes = found.training.passes if found.training else None
        export = functools.partial(exported.record, found.graph, self._options)
        return replace(found.op_metadata(), passes=passes, export=export)

    def _inlined(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[..., Any] | None:
        """While another function is traced, only a call on real tensors runs by itself."""
        if ACTIVE.get() is None:
            return None
        values = leaves([*args, *kwargs.values()])
        traced = any(isinstance(value, Tensor | Dim) for value in values)
        return self._fn if traced or not any(map(is_real, values)) else None

    def _prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Runner:
        call = Call(self._name, self._signature, args, kwargs)
        device, backend = call.device(), self._options.backend
        devices = ["cpu", "cuda"]
        if backend is not None:
            devices = ["cpu" if backend == REFERENCE else device_of(find_backend(backend))]
        if device.type not in devices:
            who = f"the backend {backend!r}" if backend else "a fused function"
            raise FusewrightError(
                f"The tensors are on {device}, and {who} runs on {' or '.join(devices)}. Move them "
                "there, or use `.lower(...)` to compile without running."
            )
        wanted = call.needing_gradients()
        with self._lock:
            is_new = wanted and isinstance(self._known(call, wanted), str)
            stands_in = is_new and _cannot_build(device)
            found, symbols = self._trace(
                call, frozenset() if stands_in else wanted, not FROZEN.is_set()
            )
        if found.training:
            return found.training.runner(call, value_builder(found.interface, call, symbols))
        runner = found.runner(call, symbols, args, kwargs)
        return _while_nothing_builds(runner, device) if stands_in else runner


def freeze(frozen: bool = True) -> None:
    """From now on, in every thread, a call that would trace or compile is an error that says why.

    Call it once a server has warmed up. `freeze(False)` allows compiling again.
    """
    if frozen:
        FROZEN.set()
    else:
        FROZEN.clear()


def library_op(fn: Callable[..., Any]) -> Fused:
    """Fuse a function of our own. It serves a whole program, so it may specialise often."""
    return Fused(fn, Options(quiet=True))


def fuse(
    fn: Callable[..., Any] | None = None,
    *,
    reassociate: bool = False,
    batch_invariant: bool = False,
    dynamic: Mapping[str, Sequence[int]] | None = None,
    backend: str | None = None,
) -> Any:
    """Compile a function of tensors into fused kernels. Use as `@fuse` or `@fuse(...)`.

    `reassociate` lets the scale of a norm or a softmax move past the next rounding and matmul.
    `batch_invariant` makes the bits of a row independent of how many rows there are.
    `dynamic={"x": [-1]}` keeps axes symbolic that would otherwise be fixed when compiling.
    `backend` insists on one, such as "triton" for CUDA tensors or "reference" for CPU tensors.
    """
    if backend not in (None, REFERENCE):
        find_backend(str(backend))
    if not isinstance(dynamic, Mapping | None) or not (fn is None or callable(fn)):
        raise FusewrightError(
            '`fuse` takes a function, and keywords such as `dynamic={"x": [-1]}`.'
        )
    options = Options(batch_invariant, dict(dynamic or {}), backend, reassociate=reassociate)
    return functools.partial(Fused, options=options) if fn is None else Fused(fn, options)
