"""How far contenders' results are from a workload's oracle."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from benchmarks.workload import Function, Workload

_SLAB_ELEMENTS = 1 << 27
"""A gigabyte in float64. The largest results would take seventeen."""


def _wide(value: torch.Tensor) -> torch.Tensor:
    return value.double() if value.is_floating_point() else value


def _slabs(
    args: Sequence[Any], row_axes: Mapping[int, int], elements: int
) -> Iterator[tuple[slice, list[Any]]]:
    """Ranges of the rows of a result of so many elements, each with its arguments in float64."""
    shared = [value if at in row_axes else _wide(value) for at, value in enumerate(args)]
    if not row_axes:
        yield slice(None), shared
        return
    (rows,) = {args[at].shape[axis] for at, axis in row_axes.items()}
    largest = max(elements, *(args[at].numel() for at in row_axes))
    count = min(rows, -(-largest // _SLAB_ELEMENTS))
    for number in range(count):
        start, stop = rows * number // count, rows * (number + 1) // count
        own = list(shared)
        for at, axis in row_axes.items():
            own[at] = _wide(args[at].narrow(axis, start, stop - start))
        yield slice(start, stop), own


def _tensors(result: Any) -> tuple[torch.Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


def _relative_error(got: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """It makes one copy in float64, which for the gradient of the largest LM head is 11 GB."""
    error: torch.Tensor = got.to(torch.float64, copy=True).sub_(wanted).norm() / wanted.norm()
    return error


def result_of(function: Function, workload: Workload, args: Sequence[Any]) -> Any:
    """It leaves `args` as they are, so that no contender's writes can hide another's errors."""
    return function(*(x.clone() if at in workload.written else x for at, x in enumerate(args)))


def errors(
    workload: Workload, args: Sequence[Any], oracle: Function, results: Mapping[str, Any]
) -> dict[str, float]:
    """The relative error of each result in its worst tensor and slab. Any NaN makes it NaN."""
    if is_right := workload.is_right:
        wide = list(map(_wide, args))
        return {name: float((~is_right(x, *wide)).double().mean()) for name, x in results.items()}
    views = {name: _tensors(workload.view(result)) for name, result in results.items()}
    elements = max(x.numel() for view in views.values() for x in view)
    found: dict[str, list[torch.Tensor]] = {name: [] for name in views}
    for rows, own in _slabs(args, workload.row_axes, elements):
        exact = _tensors(oracle(*own))
        for name, view in views.items():
            for got, wanted in zip(view, exact, strict=True):
                found[name].append(_relative_error(torch.atleast_1d(got)[rows], wanted))
    return {name: float(torch.stack(each).max()) for name, each in found.items()}
