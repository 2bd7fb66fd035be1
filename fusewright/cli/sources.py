"""What a command line names: a function, example arguments for it, or a file of Graph text."""

from __future__ import annotations

import ast
import contextlib
import importlib
import inspect
import os
import re
import runpy
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fusewright.driver.fused import Fused, fuse
from fusewright.driver.lowered import Lowered
from fusewright.ir.errors import FusewrightError, Origin
from fusewright.ir.graph import Graph
from fusewright.ir.parser import parse_graph
from fusewright.pytrees import map_leaves
from fusewright.torch_types import TO_TORCH

_TYPES = {
    name: theirs for ours, theirs in TO_TORCH.items() for name in (ours.name, ours.torch_name)
}
_TENSOR = re.compile(r"(\w+)\[\s*((?:\d+\s*(?:[,x]\s*\d+\s*)*)?)\](\.m?T)?")


@contextlib.contextmanager
def _running_user_code() -> Iterator[None]:
    """Report an exception in the user's code by its line. A bug of ours keeps its traceback."""
    try:
        yield
    except FusewrightError:
        raise
    except SyntaxError as problem:
        origin = Origin(problem.filename or "", problem.lineno or 0)
        raise FusewrightError(f"SyntaxError: {problem.msg}", origin) from None
    except Exception as problem:
        frames = traceback.extract_tb(problem.__traceback__)
        if Path(frames[-1].filename).is_relative_to(Path(__file__).parents[1]):
            raise
        origin = Origin(frames[-1].filename, frames[-1].lineno or 0)
        raise FusewrightError(f"{type(problem).__name__}: {problem}", origin) from None


def _members(where: str) -> Mapping[str, Any]:
    """The global names of a Python file or of a module."""
    if where.endswith(".py"):
        if not os.path.isfile(where):
            raise FusewrightError(f"There is no file {where}. Check the path.")
        sys.path.insert(0, str(Path(where).absolute().parent))
        return runpy.run_path(where)
    if where.startswith(".") or os.sep in where:
        raise FusewrightError(
            f"{where} is neither a module nor a Python file. Write {where}.py for a file, or a "
            "dotted name such as package.module."
        )
    sys.path.insert(0, "")
    try:
        return vars(importlib.import_module(where))
    except ModuleNotFoundError as problem:
        raise FusewrightError(f"Cannot import {where}: {problem}. Check the name.") from None


def _function(reference: str) -> Fused:
    where, _, name = reference.rpartition(":")
    if not where:
        raise FusewrightError(f"{reference!r} names no function. Write it as file.py:name.")
    members = _members(where)
    found = members.get(name)
    if not callable(found) or isinstance(found, type) or inspect.isbuiltin(found):
        known = ", ".join(key for key, value in members.items() if isinstance(value, Fused))
        raise FusewrightError(
            f"{where} has no function {name!r}. Its fused ones: {known or 'none'}."
        )
    return found if isinstance(found, Fused) else fuse(found)


def _argument(text: str) -> Any:
    if (tensor := _TENSOR.fullmatch(text)) and tensor[1] in _TYPES:
        try:
            shape = [int(size) for size in re.findall(r"\d+", tensor[2])]
            example = torch.empty(shape, dtype=_TYPES[tensor[1]], device="meta")
        except (RuntimeError, TypeError, ValueError):
            raise FusewrightError(f"{text} is too large for a tensor. Check its sizes.") from None
        return example.mT if tensor[3] and len(shape) > 1 else example
    if (name := text.removeprefix("torch.")) in _TYPES:
        return _TYPES[name]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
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
            if name in kwargs:
                raise FusewrightError(f"`{name}` is given twice. Leave one out.")
            kwargs[name] = _argument(value.strip())
        else:
            args.append(_argument(text.strip()))
    return args, kwargs


def lower_source(reference: str, arguments: Sequence[str], target: str) -> Lowered:
    with _running_user_code():
        return _function(reference)._lower_call(*_call(arguments), target)


def _filled(value: Any) -> Any:
    """A GPU tensor for a meta one: random floats, as zeros run faster, or integer zeros."""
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
    with _running_user_code():
        function = _function(reference)
        function._lower_call(*_call(arguments), None)
    args, kwargs = map_leaves(_call(arguments), _filled)
    return function.tune(*args, **kwargs)


def read_graph(path: str) -> Graph:
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8")
    except OSError as problem:
        raise FusewrightError(f"Cannot read {path}: {problem.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise FusewrightError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    return parse_graph(text, path)
