"""A plan as JSON. This is a stored format: a change needs a new version and a migration."""

from __future__ import annotations

import ast
import copy
import inspect
from collections import namedtuple
from collections.abc import Mapping
from typing import Any

import torch

from fusewright.ir import sizes
from fusewright.ir.dtypes import DTYPES
from fusewright.ir.errors import FusewrightError
from fusewright.ir.interface import Interface, Slot
from fusewright.ir.limits import check_size
from fusewright.ir.program import Access, Axes, Axis, Buffer
from fusewright.ir.regions import Extents, Region
from fusewright.pytrees import PytreeNode
from fusewright.runtime.plan import Choice, Edge, Launch, Plan

FORMAT = "fusewright-bundle"
VERSION = 3


def _read_size(text: str) -> sizes.Size:
    check_size(ast.parse(text, mode="eval").body)
    return sizes.parse(text)


def _write_value(value: Any) -> Any:
    if isinstance(value, Slot):
        return {value.kind: str(value.key) if value.kind == "size" else value.key}
    if isinstance(value, float):
        return {"float": repr(float(value))}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, PytreeNode):
        return {"class": type(value).__name__, "parts": _write_value(value.parts())}
    if isinstance(value, dict):
        return {"dict": [[_write_value(k), _write_value(v)] for k, v in value.items()]}
    if isinstance(value, tuple | list):
        items = [_write_value(item) for item in value]
        if fields := getattr(value, "_fields", None):
            return {"record": [type(value).__name__, fields, items]}
        return items if isinstance(value, list) else {"tuple": items}
    if value is None or type(value) in (bool, int, str):
        return value
    raise FusewrightError(
        f"A bundle cannot record the {type(value).__name__} among this function's defaults, "
        "compile-time arguments or results. Use plain Python values there."
    )


def _read_value(data: Any) -> Any:
    match data:
        case {"result": int(number)}:
            return Slot("result", number)
        case {"argument": str(name)}:
            return Slot("argument", name)
        case {"size": size}:
            return Slot("size", _read_size(size))
        case {"float": text}:
            return float(text)
        case {"dtype": name} if isinstance(getattr(torch, name), torch.dtype):
            return getattr(torch, name)
        case {"class": name, "parts": parts}:
            try:
                return PytreeNode.classes[name].from_parts(_read_value(parts))
            except FusewrightError as problem:
                raise ValueError(problem.message) from None
        case {"dict": pairs}:
            return {_read_value(key): _read_value(item) for key, item in pairs}
        case {"record": [name, fields, items]}:
            return namedtuple(name, fields)(*map(_read_value, items))
        case {"tuple": items}:
            return tuple(map(_read_value, items))
        case list():
            return list(map(_read_value, data))
        case dict():
            raise ValueError(f"unknown value {data}")
    return data


def _write_parameter(parameter: inspect.Parameter) -> dict[str, Any]:
    default = (
        {} if parameter.default is parameter.empty else {"default": _write_value(parameter.default)}
    )
    return {"name": parameter.name, "kind": parameter.kind.name.lower(), **default}


def _read_parameter(data: Mapping[str, Any]) -> inspect.Parameter:
    default = _read_value(data["default"]) if "default" in data else inspect.Parameter.empty
    return inspect.Parameter(
        data["name"], getattr(inspect.Parameter, data["kind"].upper()), default=default
    )


def _write_buffer(buffer: Buffer, slot: int | None) -> dict[str, Any]:
    shape = list(map(str, buffer.shape))
    common = {"name": buffer.name, "dtype": buffer.dtype.name, "shape": shape, "role": buffer.role}
    pitches = None if buffer.pitches is None else list(map(str, buffer.pitches))
    return {**common, "major": buffer.major, "pitches": pitches, "slot": slot}


def _read_buffer(data: Mapping[str, Any]) -> Buffer:
    shape = tuple(map(_read_size, data["shape"]))
    pitches = None if data["pitches"] is None else tuple(map(_read_size, data["pitches"]))
    return Buffer(data["name"], DTYPES[data["dtype"]], shape, data["role"], data["major"], pitches)


def _write_axes(axes: Axes) -> list[list[str]]:
    return [[axis.name, str(axis.extent)] for axis in axes]


def _read_axes(data: list[list[str]]) -> Axes:
    return tuple(Axis(name, _read_size(extent)) for name, extent in data)


def _write_edge(edge: Edge) -> dict[str, Any]:
    return {
        "buffer": edge.access.buffer.name,
        "index": list(map(str, edge.access.index)),
        "axes": _write_axes(edge.axes),
        "groups": list(map(_write_axes, edge.groups)),
        "copy": edge.copy,
        "alignment": edge.alignment,
        "copied": list(map(str, edge.copied)),
    }


def _read_edge(data: Mapping[str, Any], buffers: Mapping[str, Buffer]) -> Edge:
    access = Access(buffers[data["buffer"]], tuple(map(_read_size, data["index"])))
    groups = tuple(map(_read_axes, data["groups"]))
    copied = tuple(map(_read_size, data["copied"]))
    return Edge(access, _read_axes(data["axes"]), groups, data["copy"], data["alignment"], copied)


def _write_launch(launch: Launch) -> dict[str, Any]:
    choices = [
        {
            "library": choice.library,
            "edges": list(map(_write_edge, choice.edges)),
            "regions": [region.limits for region in choice.regions],
            "gpu": choice.gpu,
            "cols_multiple": choice.cols_multiple,
            "tile_counts": [
                [name, str(extent), grain] for name, extent, grain in choice.tile_counts
            ],
        }
        for choice in launch.choices
    ]
    return {
        "extents": {name: str(size) for name, size in launch.extents._asdict().items()},
        "groups": str(launch.groups),
        "work": str(launch.work),
        "narrow": list(map(str, launch.narrow)),
        "symbols": list(launch.symbols),
        "choices": choices,
    }


def _read_launch(data: Mapping[str, Any], buffers: Mapping[str, Buffer]) -> Launch:
    choices = tuple(
        Choice(
            choice["library"],
            tuple(_read_edge(edge, buffers) for edge in choice["edges"]),
            tuple(map(Region.from_limits, choice["regions"])),
            choice["cols_multiple"],
            tuple(
                (name, _read_size(extent), grain) for name, extent, grain in choice["tile_counts"]
            ),
            choice["gpu"],
        )
        for choice in data["choices"]
    )
    extents = Extents(**{name: _read_size(size) for name, size in data["extents"].items()})
    groups, work = _read_size(data["groups"]), _read_size(data["work"])
    narrow = tuple(map(_read_size, data["narrow"]))
    return Launch(extents, groups, work, narrow, tuple(data["symbols"]), choices)


def write_plan(plan: Plan) -> dict[str, Any]:
    interface = plan.interface
    buffers = (*interface.arguments, *plan.results, *plan.slots)
    return {
        "name": interface.name,
        "target": plan.target,
        "parameters": list(map(_write_parameter, interface.signature.parameters.values())),
        "constants": {name: _write_value(value) for name, value in interface.constants.items()},
        "buffers": [_write_buffer(buffer, plan.slots.get(buffer)) for buffer in buffers],
        "guards": list(map(str, interface.guards)),
        "written": sorted(interface.written),
        "returns": _write_value(interface.returns),
        "launches": list(map(_write_launch, plan.launches)),
    }


def migrated(plan: Mapping[str, Any], version: int) -> Mapping[str, Any]:
    """The plan of an older manifest, as this release would have written it."""
    plan = copy.deepcopy(plan)
    for launch in plan["launches"]:
        if version < 2:
            for choice in launch["choices"]:
                choice.update(min_rows=0, gpu=None)
        if version < 3:
            batch, *_, k = launch["narrow"] or ("1", "1")
            rows, cols = launch.pop("rows"), launch.pop("cols")
            launch["extents"] = {"m": rows, "n": cols, "k": k, "batch": batch}
            for choice in launch["choices"]:
                region = Region(m=(choice.pop("min_rows"), choice.pop("max_rows")))
                choice["regions"] = [region.limits]
    return plan


def read_plan(data: Mapping[str, Any]) -> Plan:
    buffers = {item["name"]: _read_buffer(item) for item in data["buffers"]}
    interface = Interface(
        data["name"],
        inspect.Signature(list(map(_read_parameter, data["parameters"]))),
        {name: _read_value(value) for name, value in data["constants"].items()},
        tuple(buffer for buffer in buffers.values() if buffer.role in ("argument", "scalar")),
        tuple(map(_read_size, data["guards"])),
        frozenset(data["written"]),
        _read_value(data["returns"]),
    )
    results = tuple(buffer for buffer in buffers.values() if buffer.role == "result")
    slots = {
        buffers[item["name"]]: item["slot"] for item in data["buffers"] if item["slot"] is not None
    }
    launches = tuple(_read_launch(launch, buffers) for launch in data["launches"])
    return Plan(interface, data["target"], results, slots, launches)
