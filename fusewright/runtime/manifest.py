"""A plan to and from the records of `manifest_schema`."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from fusewright.ir.dtypes import DTYPES
from fusewright.ir.interface import Interface
from fusewright.ir.kernels import Access, Axes, Axis, Buffer, Count
from fusewright.ir.regions import Extents, Region
from fusewright.ir.sizes import Shape, Size
from fusewright.runtime import manifest_schema as schema
from fusewright.runtime.plan import Argument, Choice, Launch, Plan
from fusewright.runtime.stored_values import read_size, read_value, write_value


def _write_sizes(sizes: Iterable[Size]) -> list[str]:
    return [str(size) for size in sizes]


def _read_sizes(texts: Iterable[str]) -> Shape:
    return tuple(map(read_size, texts))


def _write_parameter(parameter: inspect.Parameter) -> schema.Parameter:
    stored = schema.Parameter(parameter.name, parameter.kind.name.lower())  # type: ignore[arg-type]
    if parameter.default is not parameter.empty:
        stored.default = write_value(parameter.default)
    return stored


def _read_parameter(stored: schema.Parameter) -> inspect.Parameter:
    parameter = inspect.Parameter(stored.name, getattr(inspect.Parameter, stored.kind.upper()))
    if stored.default is msgspec.UNSET:
        return parameter
    return parameter.replace(default=read_value(stored.default))


def _write_buffer(buffer: Buffer, slot: int | None) -> schema.Buffer:
    shape = _write_sizes(buffer.shape)
    pitches = None if buffer.pitches is None else _write_sizes(buffer.pitches)
    return schema.Buffer(
        buffer.name, buffer.dtype.name, shape, buffer.role, buffer.major, pitches, slot
    )


def _read_buffer(stored: schema.Buffer) -> Buffer:
    shape = _read_sizes(stored.shape)
    pitches = None if stored.pitches is None else _read_sizes(stored.pitches)
    return Buffer(stored.name, DTYPES[stored.dtype], shape, stored.role, stored.major, pitches)


def _write_axes(axes: Axes) -> schema.Axes:
    return [(axis.name, str(axis.extent)) for axis in axes]


def _read_axes(stored: schema.Axes) -> Axes:
    return tuple(Axis(name, read_size(extent)) for name, extent in stored)


def _write_edge(edge: Argument) -> schema.Edge:
    return schema.Edge(
        edge.access.buffer.name,
        _write_sizes(edge.access.index),
        _write_axes(edge.axes),
        [_write_axes(group) for group in edge.groups],
        edge.copy,
        edge.alignment,
        _write_sizes(edge.copied),
    )


def _read_edge(stored: schema.Edge, buffers: Mapping[str, Buffer]) -> Argument:
    return Argument(
        Access(buffers[stored.buffer], _read_sizes(stored.index)),
        _read_axes(stored.axes),
        tuple(map(_read_axes, stored.groups)),
        stored.copy,
        stored.alignment,
        _read_sizes(stored.copied),
    )


def _write_choice(choice: Choice) -> schema.Choice:
    return schema.Choice(
        choice.library,
        [_write_edge(edge) for edge in choice.arguments],
        [region.limits for region in choice.regions],
        choice.gpu,
        choice.n_multiple,
        [(count.symbol, str(count.extent), count.grain) for count in choice.counts],
        {count.symbol: count.most for count in choice.counts if count.most is not None},
    )


def _read_choice(stored: schema.Choice, buffers: Mapping[str, Buffer]) -> Choice:
    return Choice(
        stored.library,
        tuple(_read_edge(edge, buffers) for edge in stored.edges),
        tuple(Region(**limits) for limits in stored.regions),
        stored.cols_multiple,
        tuple(
            Count(name, read_size(extent), tile, stored.count_limits.get(name))
            for name, extent, tile in stored.tile_counts
        ),
        stored.gpu,
    )


def _write_launch(launch: Launch) -> schema.Launch:
    return schema.Launch(
        schema.Extents(*_write_sizes(launch.extents)),
        str(launch.groups),
        str(launch.work),
        _write_sizes(launch.indexed_in_32_bits),
        list(launch.symbols),
        [_write_choice(choice) for choice in launch.choices],
    )


def _read_launch(stored: schema.Launch, buffers: Mapping[str, Buffer]) -> Launch:
    return Launch(
        Extents(*_read_sizes(msgspec.structs.astuple(stored.extents))),
        read_size(stored.groups),
        read_size(stored.work),
        _read_sizes(stored.narrow),
        tuple(stored.symbols),
        tuple(_read_choice(choice, buffers) for choice in stored.choices),
    )


def write_plan(plan: Plan) -> dict[str, Any]:
    interface = plan.interface
    buffers = (*interface.arguments, *plan.results, *plan.slots)
    stored = schema.Plan(
        interface.name,
        plan.target,
        [_write_parameter(parameter) for parameter in interface.signature.parameters.values()],
        {name: write_value(value) for name, value in interface.constants.items()},
        [_write_buffer(buffer, plan.slots.get(buffer)) for buffer in buffers],
        _write_sizes(interface.guards),
        sorted(interface.written),
        write_value(interface.returns),
        [_write_launch(launch) for launch in plan.launches],
    )
    data: dict[str, Any] = msgspec.to_builtins(stored)
    return data


def read_plan(data: Mapping[str, Any], version: int = schema.VERSION) -> Plan:
    stored = msgspec.convert(schema.migrated(data, version), schema.Plan)
    buffers = {item.name: _read_buffer(item) for item in stored.buffers}
    interface = Interface(
        stored.name,
        inspect.Signature([_read_parameter(parameter) for parameter in stored.parameters]),
        {name: read_value(value) for name, value in stored.constants.items()},
        tuple(buffer for buffer in buffers.values() if buffer.role in ("argument", "scalar")),
        _read_sizes(stored.guards),
        frozenset(stored.written),
        read_value(stored.returns),
    )
    results = tuple(buffer for buffer in buffers.values() if buffer.role == "result")
    slots = {buffers[item.name]: item.slot for item in stored.buffers if item.slot is not None}
    launches = tuple(_read_launch(launch, buffers) for launch in stored.launches)
    return Plan(interface, stored.target, results, slots, launches)
