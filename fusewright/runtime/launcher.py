"""From a plan and one call's shapes and strides to launches that only lack their addresses."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from fusewright.ir import sizes
from fusewright.ir.errors import FusewrightError
from fusewright.ir.program import ALIGNMENT, Axis, Buffer
from fusewright.ir.sizes import Size
from fusewright.runtime.call import Call, Runner, returner
from fusewright.runtime.overlap import overlap_check
from fusewright.runtime.plan import Choice, Edge, Launch, Plan
from fusewright.torch_types import TO_TORCH

Function: TypeAlias = Callable[..., object]

_WORKSPACE_ALIGNMENT = 256
_MOST_GEMM_EXTENT = 2**31 - 1024


class _Address(NamedTuple):
    base: int
    """Which of a call's addresses: the arguments', then the results', then the workspace's."""
    offset: float


_Step: TypeAlias = tuple[str, list[int | _Address]]
"""A library, and its arguments up to the SM count."""


class _Binder:
    def __init__(self, plan: Plan, call: Call, symbols: Mapping[str, int]) -> None:
        self.call = call
        self.symbols = dict(symbols)
        self.steps: list[_Step] = []
        choices = [self.choose(launch) for launch in plan.launches]

        owned = (*plan.interface.arguments, *plan.results)
        self.addresses = {buffer.name: _Address(base, 0) for base, buffer in enumerate(owned)}
        self.workspace_base, self.workspace = len(owned), 0
        for slot in sorted(set(plan.slots.values())):
            tenants = [buffer for buffer, number in plan.slots.items() if number == slot]
            address = self.reserve(max(self.value(buffer.footprint) for buffer in tenants))
            self.addresses.update({buffer.name: address for buffer in tenants})

        shared = most = self.workspace
        for launch, choice in zip(plan.launches, choices, strict=True):
            if self.value(launch.work):
                self.add(launch, choice)
                most, self.workspace = max(most, self.workspace), shared
        self.workspace = most

    def value(self, size: Size) -> int:
        return sizes.evaluate(size, self.symbols)

    def reserve(self, length: int) -> _Address:
        start = self.workspace
        self.workspace += sizes.round_up(max(length, 1), _WORKSPACE_ALIGNMENT)
        return _Address(self.workspace_base, start)

    def choose(self, launch: Launch) -> Choice:
        if (longest := max(map(self.value, launch.narrow), default=0)) > _MOST_GEMM_EXTENT:
            raise FusewrightError(
                f"A matmul has an axis of {longest}, and the limit is {_MOST_GEMM_EXTENT}. "
                "Call the function on parts of it."
            )
        rows = self.value(launch.rows)
        choice = next(c for c in launch.choices if c.max_rows is None or rows <= c.max_rows)
        for name, extent, grain in choice.tile_counts:
            self.symbols[name] = sizes.ceil_div(self.value(extent), grain)
        return choice

    def strides(self, buffer: Buffer) -> Sequence[int]:
        if buffer.role == "argument":
            return self.call.tensors[buffer.name].stride()
        return [self.value(stride) for stride in buffer.strides]

    def locate(self, edge: Edge) -> tuple[_Address, dict[Axis, int], bool]:
        """Where the edge starts, its stride along each axis, and whether that start is aligned."""
        buffer = edge.access.buffer
        base, start = self.addresses[buffer.name]
        if buffer.role == "scalar":
            # The one offset that leaves every float as it is, -0.0 included.
            return _Address(base, -0.0), {}, False
        offset = sizes.total(
            i * s for i, s in zip(edge.access.index, self.strides(buffer), strict=True)
        )
        strides = {axis: self.value(sizes.coefficient(offset, axis.name)) for axis in edge.axes}
        origin = {**self.symbols, **{axis.name: 0 for axis in edge.axes}}
        start += sizes.evaluate(offset, origin) * buffer.dtype.size
        pointer = self.call.tensors[buffer.name].data_ptr() if buffer.role == "argument" else 0
        return _Address(base, start), strides, (pointer + start) % ALIGNMENT == 0

    def packed(self, edge: Edge, actual: Mapping[Axis, int] | None) -> tuple[dict[Axis, int], int]:
        """The strides of a packed edge and its length: with the pitches of `actual`, or dense."""
        unit = ALIGNMENT // edge.access.buffer.dtype.size
        strides, step = {}, 1
        for number, group in enumerate(edge.groups):
            moving = [axis for axis in group if self.value(axis.extent) > 1]
            if number and actual and moving:
                step = actual[moving[-1]]
            step = sizes.round_up(max(step, 1), unit) if number else 1
            for axis in reversed(group):
                strides[axis], step = step, step * self.value(axis.extent)
        return strides, step

    def add(self, launch: Launch, choice: Choice) -> None:
        arguments: list[int | _Address] = []
        afterwards: list[_Step] = []
        for edge in choice.edges:
            address, strides, aligned = self.locate(edge)
            if edge.copy is not None:
                theirs, actual, order = address, strides, [a for g in edge.groups[::-1] for a in g]
                extents = [self.value(axis.extent) for axis in order]
                # An axis of one element has no meaningful stride, so it gets one that fits.
                strides, _ = self.packed(edge, actual)
                same = all(
                    n == 1 or strides[a] == actual[a] for a, n in zip(order, extents, strict=True)
                )
                if not (aligned and same and all(extents)):
                    strides, length = self.packed(edge, None)
                    address = self.reserve(length * edge.access.buffer.dtype.size)
                    outside: list[int | _Address] = [theirs, *(actual[axis] for axis in order)]
                    inside: list[int | _Address] = [address, *(strides[axis] for axis in order)]
                    if edge.writes:
                        afterwards.append((edge.copy, [*inside, *outside, *extents]))
                    elif math.prod(extents):
                        self.steps.append((edge.copy, [*outside, *inside, *extents]))
            arguments += [address, *(strides[axis] for axis in edge.axes)]
        self.steps.append(
            (choice.library, [*arguments, *(self.symbols[s] for s in launch.symbols)])
        )
        self.steps += afterwards


def bind(
    plan: Plan, functions: Mapping[str, Function], call: Call, symbols: Mapping[str, int]
) -> Runner:
    binder = _Binder(plan, call, symbols)
    device, defaults, workspace = call.device(), call.defaults, binder.workspace
    on_gpu, index = device.type == "cuda", device.index
    sm_count = torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else 1

    sources = [(call.positions[b.name], b.role == "scalar") for b in plan.interface.arguments]
    outputs = [(tuple(map(binder.value, b.shape)), TO_TORCH[b.dtype]) for b in plan.results]
    steps = [
        (
            functions[library],
            [*arguments, sm_count],
            [(at, *item) for at, item in enumerate(arguments) if isinstance(item, _Address)],
        )
        for library, arguments in binder.steps
    ]
    written = plan.interface.written
    check = overlap_check(written, call) if written else None
    finish = returner(plan.interface, call, symbols)

    def run(values: Sequence[Any]) -> Any:
        if on_gpu and torch._C._cuda_getDevice() != index:
            with torch.cuda.device(index):
                return run(values)
        if defaults:
            values = (*values, *defaults)
        if check:
            check(values)
        results = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in outputs]
        bases = [values[at] if by_value else values[at].data_ptr() for at, by_value in sources]
        bases += [result.data_ptr() for result in results]
        if workspace:
            # Freed on return: the allocator only reuses it for later work on this stream.
            scratch = torch.empty(workspace, dtype=torch.uint8, device=device)
            bases.append(scratch.data_ptr())
        # `torch.cuda.current_stream()` alone would cost as much as a launch.
        stream = torch._C._cuda_getCurrentRawStream(index) if on_gpu else 0
        for function, template, holes in steps:
            arguments: list[Any] = template.copy()
            for at, base, offset in holes:
                arguments[at] = bases[base] + offset
            function(*arguments, stream)
        return finish(values, results)

    return run
