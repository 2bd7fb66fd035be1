"""Element types."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class DType:
    name: str
    kind: Literal["bool", "int", "float", "bits"]
    size: int
    """Bytes an element."""
    torch_name: str
    limits: tuple[int, int] | None = None
    """The range that a cast to this type saturates at, if it does."""

    def __repr__(self) -> str:
        return self.name

    @property
    def extremes(self) -> tuple[int | float, int | float]:
        """The lowest and the highest value of a type that arithmetic is done in."""
        if self.kind == "float":
            return -math.inf, math.inf
        limit = 1 << (8 * self.size - 1)
        return -limit, limit - 1

    @property
    def wide(self) -> DType:
        """The type that arithmetic on this one is done in. It holds every value exactly."""
        if self.kind == "float":
            return F32
        return I32 if self.kind == "int" and self.size < 4 else self


BOOL = DType("bool", "bool", 1, "bool")
U8 = DType("u8", "int", 1, "uint8", (0, 255))
I8 = DType("i8", "int", 1, "int8", (-128, 127))
I16 = DType("i16", "int", 2, "int16", (-32768, 32767))
I32 = DType("i32", "int", 4, "int32")
I64 = DType("i64", "int", 8, "int64")
E4M3 = DType("e4m3", "float", 1, "float8_e4m3fn", (-448, 448))
E5M2 = DType("e5m2", "float", 1, "float8_e5m2", (-57344, 57344))
F16 = DType("f16", "float", 2, "float16")
BF16 = DType("bf16", "float", 2, "bfloat16")
F32 = DType("f32", "float", 4, "float32")

E8M0 = DType("e8m0", "bits", 1, "float8_e8m0fnu")
E2M1X2 = DType("e2m1x2", "bits", 1, "float4_e2m1fn_x2")
"""Types of the kind "bits" are only moved and bitcast. The library gives them their meaning."""

DTYPES = {
    t.name: t for t in (BOOL, U8, I8, I16, I32, I64, E4M3, E5M2, F16, BF16, F32, E8M0, E2M1X2)
}

FP8 = (E4M3, E5M2)

RAW = {t.size: t for t in (U8, I16, I32, I64)}
"""For each size, a type that moves any bit pattern unchanged."""
