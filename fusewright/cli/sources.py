"""What a command line names: a function, example arguments for it, or a file of Graph text."""

from __future__ import annotations

import ast
import importlib
import re
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from fusewright.driver.fused import Fused, fuse
from fusewright.driver.lowered import Lowered
from fusewright.ir.errors import FusewrightError
from fusewright.ir.graph import Graph
from fusewright.ir.interface import map_leaves
from fusewright.ir.parser import parse_graph
from fusewright.torch_types import TO_TORCH

_TYPES = {
    name: theirs for ours, theirs in TO_TORCH.items() for name in (ours.name, ours.torch_name)
}
_TENSOR = re.compile(r"(\w+)\[\s*((?:\d+\s*(?:[,x]\s*\d+\s*)*)?)\](\.m?T)?")


def _function(reference: str) -> Fused:
    where, _, name = reference.rpartition(":")
    if not where:
        raise FusewrightError(f"{reference!r} names no function. Write it as file.py:name.")
    if where.endswith(".py"):
        if not Path(where).is_file():
            raise FusewrightError(f"There is no file {where}. Check the path.")
        sys.path.insert(0, str(Path(where).absolute().parent))
        members = runpy.run_path(where)
    else:
        sys.path.insert(0, "")
        try:
            members = vars(importlib.import_module(where))
        except ModuleNotFoundError as problem:
            raise FusewrightError(f"Cannot import {where}: {problem}. Check the name.") from None
    found = members.get(name)
    if not callable(found):
        known = ", ".join(key for key, value in members.items() if isinstance(value, Fused))
        raise FusewrightError(
            f"{where} has no function {name!r}. Its fused ones: {known or 'none'}."
        )
    return found if isinstance(found, Fused) else fuse(found)


def _argument(text: str) -> Any:
    if (tensor := _TENSOR.fullmatch(text)) and tensor[1] in _TYPES:
        shape = [int(size) for size in re.findall(r"\d+", tensor[2])]
        example = torch.empty(shape, dtype=_TYPES[tensor[1]], device="meta")
        return example.mT if tensor[3] and len(shape) > 1 else example
    if (name := text.removeprefix("torch.")) in _TYPES:
        return _TYPES[name]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        if text.isidentifier():
            return text
        raise FusewrightError(
            f"Cannot read the argument {text!r}. Write a tensor as 'bf16[4096,1024]', with one of "
            f"{', '.join(t.name for t in TO_TORCH)}, and anything else as in Python."
        ) from None


def _call(arguments: Sequence[str]) -> tuple[list[Any], dict[str, Any]]:
    args, kwargs = [], {}
    for text in arguments:
        name, equals, value = text.partition("=")
        if equals and name.isidentifier():
            kwargs[name] = _argument(value.strip())
        else:
            args.append(_argument(text.strip()))
    return args, kwargs


def lower_source(reference: str, arguments: Sequence[str], target: str) -> Lowered:
    return _function(reference)._lower_call(*_call(arguments), target)


def _filled(value: Any) -> Any:
    """On the GPU. Floats are random, since zeros run faster, and integers are valid indices."""
    if not isinstance(value, torch.Tensor):
        return value
    tensor = torch.zeros_like(value, device="cuda")
    if value.is_floating_point() and value.dtype != torch.float4_e2m1fn_x2:
        tensor.copy_(torch.randn(value.shape, device="cuda"))
    return tensor


def tune_source(reference: str, arguments: Sequence[str]) -> str:
    if not torch.cuda.is_available():
        raise FusewrightError(
            "There is no GPU to time kernels on. `--build` compiles the candidates into the cache, "
            "for a machine that has one."
        )
    args, kwargs = map_leaves(_call(arguments), _filled)
    return _function(reference).tune(*args, **kwargs)


def read_graph(path: str) -> Graph:
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8")
    except OSError as problem:
        raise FusewrightError(f"Cannot read {path}: {problem.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise FusewrightError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    return parse_graph(text, path)
