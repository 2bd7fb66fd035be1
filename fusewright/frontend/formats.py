"""Quantisation formats, as data. Only the frontend reads them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

import torch

from fusewright.ir.errors import FusewrightError
from fusewright.pytrees import PytreeNode

FP4 = torch.float4_e2m1fn_x2
INT4, UINT4 = torch.int4, torch.uint4  # type: ignore[attr-defined]

NIBBLES = INT4, UINT4
INTEGERS = {torch.int8: (-128, 127), INT4: (-8, 7), UINT4: (0, 15)}
"""For each integer element type, its least and its greatest value."""

LARGEST = {
    torch.float8_e4m3fn: 448.0,
    torch.float8_e5m2: 57344.0,
    torch.int8: 127.0,
    FP4: 6.0,
    INT4: 7.0,
    UINT4: 7.0,
}
"""For each element type, the magnitude to which `quantize` scales the largest of a block."""

LAYOUTS = ("row", "column", "swizzled")

_RULES = {
    torch.float32: ("exact", "ceil", "floor"),
    torch.float8_e8m0fnu: ("ceil", "floor"),
    torch.float8_e4m3fn: ("exact",),
}


@dataclasses.dataclass(frozen=True, repr=False, init=False)
class Format(PytreeNode):
    """x is about element * scale, with one scale for each block.

    `block` is (rows, columns), where None is a whole axis; an integer n means (1, n).
    With amax the block's largest magnitude, and at least `amax_floor`, `rule` makes the scale:
    "exact" is amax over the largest element, "ceil" rounds that up to a power of two, and "floor"
    is the OCP MX rule, which aligns the exponents of amax and of the largest element.
    """

    constant: ClassVar[bool] = True

    element: torch.dtype
    block: tuple[int | None, int | None]
    scale_dtype: torch.dtype
    rule: str
    amax_floor: float

    def __init__(
        self,
        element: torch.dtype,
        block: int | tuple[int | None, int | None],
        scale_dtype: torch.dtype = torch.float32,
        rule: Literal["exact", "ceil", "floor"] = "exact",
        amax_floor: float = 1e-10,
    ) -> None:
        pair = tuple(block) if isinstance(block, tuple | list) else (1, block)
        if element not in LARGEST:
            raise FusewrightError(f"Elements cannot be {element}. Use one of {list(LARGEST)}.")
        if scale_dtype not in _RULES:
            raise FusewrightError(f"Scales cannot be {scale_dtype}. Use one of {list(_RULES)}.")
        if rule not in _RULES[scale_dtype]:
            raise FusewrightError(
                f"{scale_dtype} scales cannot follow {rule!r}. Use one of {_RULES[scale_dtype]}."
            )
        if len(pair) != 2 or not all(n is None or (isinstance(n, int) and n > 0) for n in pair):
            raise FusewrightError(
                f"{block!r} is not a block. Give (rows, columns): positive, or None for all."
            )
        if not isinstance(amax_floor, int | float) or not 0 <= amax_floor < float("inf"):
            raise FusewrightError(f"`amax_floor` is {amax_floor!r}. Give a number, 0 or more.")
        pair = tuple(n and int(n) for n in pair)
        values = element, pair, scale_dtype, rule, float(amax_floor)
        for field, value in zip(dataclasses.fields(self), values, strict=True):
            object.__setattr__(self, field.name, value)

    @functools.cached_property
    def _text(self) -> str:
        return f"Format({', '.join(f'{key}={value!r}' for key, value in self.parts().items())})"

    def __repr__(self) -> str:
        return self._text

    def parts(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @classmethod
    def from_parts(cls, parts: Mapping[str, Any]) -> Self:
        return cls(**parts)


def per_item(fmt: Format, stored: torch.dtype = torch.uint8) -> int:
    """How many elements each item of a tensor of data holds."""
    return 2 * stored.itemsize if fmt.element in (FP4, *NIBBLES) else 1


FP8_TENSOR = Format(torch.float8_e4m3fn, (None, None))
FP8_ROW = Format(torch.float8_e4m3fn, (1, None))
FP8_1x128 = Format(torch.float8_e4m3fn, (1, 128))
FP8_128x128 = Format(torch.float8_e4m3fn, (128, 128))
INT8_ROW = Format(torch.int8, (1, None))
MXFP8 = Format(torch.float8_e4m3fn, 32, torch.float8_e8m0fnu, "ceil", 0)
MXFP4 = Format(FP4, 32, torch.float8_e8m0fnu, "ceil", 0)
NVFP4 = Format(FP4, 16, torch.float8_e4m3fn, "exact", 0)
