"""The instructions that only SM100 has, and the layouts and descriptors that they take.

The rules that comments cite are those of the PTX ISA's memory consistency model for `tcgen05`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from cutlass import Int32

from fusewright.backends.cute.device.control import Value, ptx
from fusewright.backends.cute.gemm.device.descriptors import descriptor
from fusewright.backends.cute.gemm.device.fragment import Fragment

LANES, COLUMNS = 128, 512
"""The shape of tensor memory, whose cells have 32 bits. An address is `lane << 16 | column`."""

FRAGMENT = Fragment(lanes_per_row=4, rows_per_thread=2, run=2)
"""How `tcgen05.ld.16x256b` spreads 16 lanes of tensor memory over a warp."""

_DESCRIPTOR_VERSION = 1 << 14
_FORMATS = {"f16": 0, "bf16": 1, "e4m3": 0, "e5m2": 1, "i8": 1, "e2m1x2": 1}


def register_of(row: int, column: int) -> int:
    """Which of a load's registers has one of a thread's rows and columns."""
    run, within = divmod(column, FRAGMENT.run)
    return (run * FRAGMENT.rows_per_thread + row) * FRAGMENT.run + within


def matrix_descriptor(address: Value, swizzle: int, leading: int, stride: int) -> tuple[Value, int]:
    low, high = descriptor(address, swizzle, leading, stride)
    return low, high | _DESCRIPTOR_VERSION


@dataclass(frozen=True)
class Mma:
    """An MMA over 32 bytes of K. Each pair describes the left operand, and then the right."""

    shape: tuple[int, int]
    elements: tuple[str, str]
    transposed: tuple[bool, bool] = (False, False)
    """Whether each operand is MN-major."""
    scale: str | None = None

    @property
    def kind(self) -> str:
        if self.elements[0] == "e2m1x2":
            nvfp4 = self.scale == "e4m3"
            return "mxf4nvf4.block_scale.block16" if nvfp4 else "mxf4.block_scale.block32"
        plain = {"f16": "f16", "bf16": "f16", "i8": "i8"}.get(self.elements[0], "f8f6f4")
        return "mxf8f6f4.block_scale" if self.scale else plain

    def descriptor(self, scale_byte: int = 0, formats: Sequence[Value] = ()) -> Value:
        """`scale_byte` is the first of a cell's scales to use. `formats` overrule `elements`."""
        fields = self.transposed[0] << 15 | self.transposed[1] << 16
        fields |= self.shape[1] >> 3 << 17 | self.shape[0] >> 4 << 24
        if self.scale:
            fields |= scale_byte << 4 | (self.scale == "e8m0") << 23 | scale_byte << 29
        else:
            fields |= (2 if self.kind == "i8" else 1) << 4
        left, right = formats or [_FORMATS[name] for name in self.elements]
        return left << 7 | right << 10 | fields


def _by_one_thread(instruction: str, *operands: Value, setup: str = "") -> None:
    """A commit tracks only its own thread's work, and a whole warp always elects the same one."""
    code = f"{{ .reg .pred one; elect.sync _|one, 0xffffffff; {setup} @one {instruction} }}"
    ptx(code, (), *map(Int32, operands))


class TensorCores:
    """The tensor cores of one CTA, or two that share each MMA. A whole warp calls each method."""

    def __init__(self, ctas: int) -> None:
        self.ctas, self.group = ctas, f"cta_group::{ctas}"

    def allocate(self, slot: Value, columns: int) -> None:
        """Write the address of new columns to shared memory, and let other CTAs have the rest."""
        ptx(f"tcgen05.alloc.{self.group}.sync.aligned.shared::cta.b32 [%0], {columns};", (), slot)
        ptx(f"tcgen05.relinquish_alloc_permit.{self.group}.sync.aligned;", ())

    def free(self, address: Value, columns: int) -> None:
        ptx(f"tcgen05.dealloc.{self.group}.sync.aligned.b32 %0, {columns};", (), address)

    def fence_before_sync(self) -> None:
        ptx("tcgen05.fence::before_thread_sync;", ())

    def fence_after_sync(self) -> None:
        ptx("tcgen05.fence::after_thread_sync;", ())

    def copy_scales(self, address: Value, matrix: tuple[Value, int]) -> None:
        """Copy 32 lines of 16 bytes to four columns of each quarter of the lanes, in each CTA."""
        _by_one_thread(
            f"tcgen05.cp.{self.group}.32x128b.warpx4 [%0], source;",
            address,
            *matrix,
            setup=".reg .b64 source; mov.b64 source, { %1, %2 };",
        )

    def multiply(
        self,
        mma: Mma,
        descriptor: Value,
        sums: Value,
        matrices: Sequence[tuple[Value, int]],
        scales: Sequence[Value],
        *,
        adds: bool,
    ) -> None:
        setup = ".reg .b64 a, b; mov.b64 a, { %2, %3 }; mov.b64 b, { %4, %5 };"
        setup += f" .reg .pred adds; setp.ne.b32 adds, {int(adds)}, 0;"
        operands = f"[%0], a, b, %1, {'[%6], [%7], ' if scales else ''}adds"
        _by_one_thread(
            f"tcgen05.mma.{self.group}.kind::{mma.kind} {operands};",
            *(sums, descriptor, *matrices[0], *matrices[1], *scales),
            setup=setup,
        )

    def commit(self, barrier: Value) -> None:
        """Arrive on that barrier of every CTA, once all copies and MMAs so far are complete."""
        code = f"tcgen05.commit.{self.group}.mbarrier::arrive::one.shared::cluster"
        if self.ctas == 1:
            _by_one_thread(f"{code}.b64 [%0];", barrier)
        else:
            setup = ".reg .b16 both; mov.b16 both, 3;"
            _by_one_thread(f"{code}.multicast::cluster.b64 [%0], both;", barrier, setup=setup)

    def load(self, address: Value, columns: int) -> list[Value]:
        """Load the bits of 16 lanes, which must lie in quarter `warp % 4` of them all."""
        count = columns * FRAGMENT.rows_per_thread // FRAGMENT.lanes_per_row
        registers = ", ".join(f"%{number}" for number in range(count))
        code = f"tcgen05.ld.sync.aligned.16x256b.x{columns // 8}.b32 {{ {registers} }}, [%{count}];"
        return list(ptx(code, (Int32,) * count, address, pure=False))

    def await_loads(self) -> None:
        ptx("tcgen05.wait::ld.sync.aligned;", ())
