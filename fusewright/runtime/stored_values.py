"""How a manifest encodes sizes, and the Python values among defaults, constants and results.

JSON's own values stand for themselves. Any other value is an object whose key names its kind.
"""

from __future__ import annotations

import ast
from collections import namedtuple
from typing import Any

import torch

from fusewright.ir import sizes
from fusewright.ir.errors import FusewrightError
from fusewright.ir.interface import Slot
from fusewright.ir.limits import check_size
from fusewright.pytrees import PytreeNode


def read_size(text: str) -> sizes.Size:
    check_size(ast.parse(text, mode="eval").body)
    return sizes.parse(text)


def write_value(value: Any) -> Any:
    if isinstance(value, Slot):
        return {value.kind: str(value.key) if value.kind == "size" else value.key}
    if isinstance(value, float):
        return {"float": repr(float(value))}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, PytreeNode):
        return {"class": type(value).__name__, "parts": write_value(value.parts())}
    if isinstance(value, dict):
        return {"dict": [[write_value(k), write_value(v)] for k, v in value.items()]}
    if isinstance(value, tuple | list):
        items = [write_value(item) for item in value]
        if fields := getattr(value, "_fields", None):
            return {"record": [type(value).__name__, fields, items]}
        return items if isinstance(value, list) else {"tuple": items}
    if value is None or type(value) in (bool, int, str):
        return value
    raise FusewrightError(
        f"A bundle cannot record the {type(value).__name__} among this function's defaults, "
        "compile-time arguments or results. Use plain Python values there."
    )


def read_value(data: Any) -> Any:
    match data:
        case {"result": int(number)}:
            return Slot("result", number)
        case {"argument": str(name)}:
            return Slot("argument", name)
        case {"size": size}:
            return Slot("size", read_size(size))
        case {"float": text}:
            return float(text)
        case {"dtype": name} if isinstance(getattr(torch, name), torch.dtype):
            return getattr(torch, name)
        case {"class": name, "parts": parts}:
            try:
                return PytreeNode.classes[name].from_parts(read_value(parts))
            except FusewrightError as problem:
                raise ValueError(problem.message) from None
        case {"dict": pairs}:
            return {read_value(key): read_value(item) for key, item in pairs}
        case {"record": [name, fields, items]}:
            return namedtuple(name, fields)(*map(read_value, items))
        case {"tuple": items}:
            return tuple(map(read_value, items))
        case list():
            return list(map(read_value, data))
        case dict():
            raise ValueError(f"unknown value {data}")
    return data
