"""From a plan and one call's shapes and strides to launches that only lack their addresses."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from fusewright.ir import sizes
from fusewright.ir.backend import Function
from fusewright.ir.errors import FusewrightError
from fusewright.ir.kernels import Axis, Buffer, Pointer, Signature
from fusewright.ir.regions import Extents, evaluate_extents
from fusewright.ir.sizes import Size
from fusewright.runtime.call import Call
from fusewright.runtime.dispatch import Runner
from fusewright.runtime.overlap import overlap_check
from fusewright.runtime.plan import Argument, Choice, Launch, Plan
from fusewright.runtime.results import return_builder
from fusewright.runtime.stages import stages
from fusewright.torch_types import TO_TORCH

_WORKSPACE_ALIGNMENT = 256
_CACHE_LINE = 128
"""The rows of a copy start on cache lines, or each load of a GEMM would straddle two."""
_MOST_GEMM_EXTENT = 2**31 - 1024


class _Thread(threading.local):
    has_context = False
    """The CUDA driver, which encodes tensor maps, does not give a new thread its context."""


_thread = _Thread()


class _Address(NamedTuple):
    base: int
    """Which of a call's addresses: the arguments', then the results', then the workspace's."""
    offset: float


_Pointer: TypeAlias = Pointer[int | _Address]
_Step: TypeAlias = tuple[str, list[int | _Address]]
"""A library, and its arguments up to the SM count."""


class _Binder:
    """An argument that is not among `tensors` counts as aligned, with its expected strides."""

    def __init__(
        self, plan: Plan, tensors: Mapping[str, torch.Tensor], symbols: Mapping[str, int], gpu: str
    ) -> None:
        self.tensors, self.gpu = tensors, gpu
        self.symbols = dict(symbols)
        self.steps: list[_Step] = []
        owned = (*plan.interface.arguments, *plan.results)
        self.addresses = {buffer.name: _Address(base, 0) for base, buffer in enumerate(owned)}
        self.workspace_base, self.workspace = len(owned), 0
        self.choices = [self.choose(launch) for launch in plan.launches]
        for slot in sorted(set(plan.slots.values())):
            tenants = [buffer for buffer, number in plan.slots.items() if number == slot]
            address = self.reserve(max(self.value(buffer.footprint) for buffer in tenants))
            self.addresses.update({buffer.name: address for buffer in tenants})

        shared = most = self.workspace
        for launch, choice in zip(plan.launches, self.choices, strict=True):
            if self.value(launch.work):
                self.add(launch, choice)
                most, self.workspace = max(most, self.workspace), shared
        self.workspace = most

    def value(self, size: Size) -> int:
        return sizes.evaluate(size, self.symbols)

    def values(self, shape: Sequence[Size]) -> tuple[int, ...]:
        return tuple(map(self.value, shape))

    def reserve(self, length: int) -> _Address:
        start = self.workspace
        self.workspace += sizes.round_up(max(length, 1), _WORKSPACE_ALIGNMENT)
        return _Address(self.workspace_base, start)

    def admits(self, choice: Choice, extents: Extents) -> bool:
        meant = choice.gpu in (None, self.gpu) and any(r.holds(extents) for r in choice.regions)
        needs = (
            argument for argument in choice.arguments if argument.groups and argument.copy is None
        )
        whole = extents.n % choice.n_multiple == 0
        return (
            meant
            and whole
            and all(self.fits(argument, *self.locate(argument)) for argument in needs)
        )

    def choose(self, launch: Launch) -> Choice:
        extents = evaluate_extents(launch.extents, launch.groups, self.symbols)
        for choice in launch.choices:
            # The layout of a store of partials depends on their number.
            self.symbols |= {count.symbol: count.at(self.symbols) for count in choice.counts}
            if self.admits(choice, extents):
                return choice
        raise AssertionError("the last choice takes any call")

    def is_given(self, buffer: Buffer) -> bool:
        return buffer.role == "argument" and buffer.name in self.tensors

    def strides(self, buffer: Buffer) -> Sequence[int]:
        if self.is_given(buffer) and buffer.pitches is None:
            return self.tensors[buffer.name].stride()
        return self.values(buffer.strides)

    def locate(self, argument: Argument) -> tuple[int, dict[Axis, int]]:
        """The bytes from the buffer's start to the access's, and its stride along each axis."""
        buffer = argument.access.buffer
        pairs = zip(argument.access.index, self.strides(buffer), strict=True)
        offset = sizes.total(index * stride for index, stride in pairs)
        strides = {axis: self.value(sizes.coefficient(offset, axis.name)) for axis in argument.axes}
        origin = {**self.symbols, **{axis.name: 0 for axis in argument.axes}}
        return sizes.evaluate(offset, origin) * buffer.dtype.size, strides

    def fits(self, argument: Argument, start: int, actual: Mapping[Axis, int]) -> bool:
        """Whether an access has the layout that its kernel assumes. An axis of extent 1 does."""
        buffer, (needed, _) = argument.access.buffer, self.laid_out(argument, actual)
        pointer = self.tensors[buffer.name].data_ptr() if self.is_given(buffer) else 0
        same = all(self.value(a.extent) == 1 or needed[a] == actual[a] for a in argument.axes)
        empty = any(self.value(axis.extent) == 0 for axis in argument.axes)
        return (same or empty) and (pointer + start) % argument.alignment == 0

    def laid_out(
        self, argument: Argument, actual: Mapping[Axis, int] | None
    ) -> tuple[dict[Axis, int], int]:
        """The strides and the length of a layout: with the pitches of `actual`, or else dense."""
        alignment = _CACHE_LINE if actual is None else argument.alignment
        unit = alignment // argument.access.buffer.dtype.size
        strides, step = {}, 1
        for number, group in enumerate(argument.groups):
            moving = [axis for axis in group if self.value(axis.extent) > 1]
            if number and actual and moving:
                step = actual[moving[-1]]
            # TMA cannot repeat a row, as a stride of 0 would ask it to.
            step = sizes.round_up(max(step, 1) if argument.copy else step, unit) if number else 1
            for axis in reversed(group):
                strides[axis], step = step, step * self.value(axis.extent)
        return strides, step

    def before_buffer(self, argument: Argument) -> dict[Axis, int]:
        """The steps along axes that lie before the buffer: a segment is indexed by all of N."""
        origin, skipped = {**self.symbols, **{axis.name: 0 for axis in argument.axes}}, {}
        for index in argument.access.index:
            moving = [axis for axis in argument.axes if axis.name in sizes.symbols(index)]
            if moving and (start := sizes.evaluate(index, origin)) < 0:
                step = self.value(sizes.coefficient(index, moving[0].name))
                skipped[moving[0]] = sizes.ceil_div(-start, step)
        return skipped

    def repack(self, argument: Argument, source: _Address, actual: Mapping[Axis, int]) -> _Address:
        """Copy a load's elements to the workspace, in the order of its groups."""
        assert argument.copy is not None
        strides, length = self.laid_out(argument, None)
        element = argument.access.buffer.dtype.size
        copy = self.reserve(length * element)
        order = [axis for group in reversed(argument.groups) for axis in group]
        skipped = self.before_buffer(argument)
        ends = dict(zip(argument.axes, map(self.value, argument.copied), strict=True))
        extents = [ends[axis] - skipped.get(axis, 0) for axis in order]

        def pointer(origin: _Address, steps: Mapping[Axis, int]) -> _Pointer:
            skip = sum(count * steps[axis] for axis, count in skipped.items())
            return Pointer(_Address(origin.base, origin.offset + skip * element), steps)

        if all(extents):
            # A copy kernel has one load, one store, and a symbol for the extent of each axis.
            symbols = {axis.name: extent for axis, extent in zip(order, extents, strict=True)}
            signature = Signature((tuple(order), tuple(order)), tuple(symbols))
            pointers = [pointer(source, actual), pointer(copy, strides)]
            self.steps.append((argument.copy, signature.pack(pointers, symbols)))
        return copy

    def add(self, launch: Launch, choice: Choice) -> None:
        pointers: list[_Pointer] = []
        for argument in choice.arguments:
            start, strides = self.locate(argument)
            base, offset = self.addresses[argument.access.buffer.name]
            # Adding -0.0 leaves every float as it is, -0.0 included.
            address = _Address(
                base, -0.0 if argument.access.buffer.role == "scalar" else offset + start
            )
            if argument.copy and not (
                all(map(self.value, argument.copied)) and self.fits(argument, start, strides)
            ):
                address, strides = (
                    self.repack(argument, address, strides),
                    self.laid_out(argument, None)[0],
                )
            elif argument.groups:
                strides = self.laid_out(argument, strides)[0]
            pointers.append(Pointer(address, strides))
        self.steps.append((choice.library, launch.signature(choice).pack(pointers, self.symbols)))


class DryRun(NamedTuple):
    choices: list[int]
    """For each of the plan's launches, the number of the choice that it takes."""
    symbols: dict[str, int]
    """The call's symbols, and those that its choices define."""
    workspace: int


def dry_run(plan: Plan, symbols: Mapping[str, int]) -> DryRun:
    """What an untuned call would do, on aligned tensors that have their expected strides."""
    binder = _Binder(plan, {}, symbols, gpu="")
    pairs = zip(plan.launches, binder.choices, strict=True)
    choices = [launch.choices.index(choice) for launch, choice in pairs]
    return DryRun(choices, binder.symbols, binder.workspace)


def _require_32_bit_extents(plan: Plan, symbols: Mapping[str, int]) -> None:
    extents = (size for launch in plan.launches for size in launch.indexed_in_32_bits)
    longest = max((sizes.evaluate(size, symbols) for size in extents), default=0)
    if longest > _MOST_GEMM_EXTENT:
        raise FusewrightError(
            f"A matmul has an axis of {longest}, and the limit is {_MOST_GEMM_EXTENT}. "
            "Call the function on parts of it."
        )


def bind(
    plan: Plan, functions: Mapping[str, Function], call: Call, symbols: Mapping[str, int]
) -> Runner:
    device, defaults = call.device(), call.defaults
    on_gpu, index = device.type == "cuda", device.index
    gpu = torch.cuda.get_device_name(device) if on_gpu else "CPU"
    binder = _Binder(plan, call.tensors, symbols, gpu)
    _require_32_bit_extents(plan, binder.symbols)
    sm_count = torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else 1

    sources = [(call.positions[b.name], b.role == "scalar") for b in plan.interface.arguments]
    first_result, result_count = len(sources), len(plan.results)
    allocations = {
        base: (binder.values(b.shape), binder.values(b.strides), TO_TORCH[b.dtype])
        for base, b in enumerate(plan.results, first_result)
    }
    # The last row gets its padding too, since a backward pass may move that with the row's end.
    padded = {
        base - first_result: shape
        for base, (shape, strides, _) in allocations.items()
        if len(shape) > 1 and strides[-1] == 1 and strides[-2] > shape[-1]
    }
    for number in padded:
        shape, strides, dtype = allocations[first_result + number]
        allocations[first_result + number] = (*shape[:-1], strides[-2]), strides, dtype
    if binder.workspace:
        # Freed on return: the allocator only reuses it for later work on this stream.
        allocations[binder.workspace_base] = (binder.workspace,), (1,), torch.uint8
    unallocated: list[Any] = [None] * len(allocations)
    steps = [
        (
            functions[library],
            [*arguments, sm_count],
            [(at, *item) for at, item in enumerate(arguments) if isinstance(item, _Address)],
        )
        for library, arguments in binder.steps
    ]
    uses = [{base for _, base, _ in holes} for _, _, holes in steps]
    donated = {binder.addresses[name].base for name in plan.interface.donated}
    staged = [
        (allocated, steps[launches], [sources[base][0] for base in freed])
        for allocated, launches, freed in stages(uses, [*allocations], donated)
    ]
    written = plan.interface.written
    check = overlap_check(written, call) if written else None
    finish = return_builder(plan.interface, call, symbols)

    def launch(values: Sequence[Any]) -> Any:
        if defaults:
            values = (*values, *defaults)
        if check:
            check(values)
        # These are loops because a comprehension costs a function call before Python 3.12.
        bases = []
        for at, by_value in sources:
            bases.append(values[at] if by_value else values[at].data_ptr())
        made = unallocated.copy()
        bases += unallocated
        # `torch.cuda.current_stream()` alone would cost as much as a launch.
        stream = torch._C._cuda_getCurrentRawStream(index) if on_gpu else 0
        for allocated, launches, freed in staged:
            for base in allocated:
                shape, strides, dtype = allocations[base]
                tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
                made[base - first_result], bases[base] = tensor, tensor.data_ptr()
            for function, template, holes in launches:
                arguments: list[Any] = template.copy()
                for at, base, offset in holes:
                    arguments[at] = bases[base] + offset
                function(*arguments, stream)
            for at in freed:
                values[at].set_()
        for number in padded:
            made[number].as_strided_(padded[number], made[number].stride())
        return finish(values, made[:result_count])

    def run(values: Sequence[Any]) -> Any:
        if torch._C._cuda_getDevice() != index:
            with torch.cuda.device(index):
                return launch(values)
        if not _thread.has_context:
            torch.cuda.set_device(index)
            _thread.has_context = True
        return launch(values)

    return run if on_gpu else launch
