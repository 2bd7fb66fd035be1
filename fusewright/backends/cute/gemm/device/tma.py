"""Tensor maps, and the layouts in swizzled shared memory of the boxes that TMA moves with them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64
from cutlass.experimental.cuda import tensor_map

from fusewright.backends.cute.conventions import ALIGNMENT
from fusewright.backends.cute.device.control import Value, at_least_one, imax, ptx, when
from fusewright.backends.cute.device.memory import Group, Memory
from fusewright.backends.hardware import STAGE_K_BYTES

WIDEST_SWIZZLE = STAGE_K_BYTES
"""The span of the widest swizzle, in bytes."""
SWIZZLE_LINES = 8
"""A swizzle repeats after so many lines, so a box starts on a multiple of them."""

_SMALL_TENSOR, _BIT_OF_LARGE_TENSORS = 128 << 10, 85
"""Some drivers set that bit of a smaller tensor's map, and Blackwell then faults past its end."""
_RAW = {1: cutlass.Uint8, 2: cutlass.Uint16, 4: cutlass.Int32, 8: cutlass.Int64}


def swizzled(line: Value, within: Value, width: int) -> Value:
    """The swizzled offset of a byte: each 16-byte chunk is XORed with its 128-byte line number."""
    start = line * width
    return start + (within ^ ((start >> 3) & (width - 16)))


def _clear_bit(address: Value, bit: int) -> None:
    word, within = divmod(bit, Int32.width)
    words = cute.make_tensor(cute.make_ptr(Int32, address, assumed_align=4), word + 1)
    words[word] = words[word] & ~(1 << within)


class TensorMap:
    """A matrix, or a batch of them, that moves in boxes of `lines` lines of `width` bytes.

    TMA loads zeros for what lies outside the matrix, and drops it when storing. One thread makes
    each request, and gives the box's position along `dense`, along `across` and in each batch
    that moves the memory.
    """

    def __init__(
        self,
        memory: Memory,
        dense: Group,
        across: Group,
        batches: Sequence[Group],
        width: int,
        lines: Value,
    ) -> None:
        self.memory, self.width, self.lines = memory, width, lines
        self.groups = dense, across, *filter(memory.moves_along, batches)
        self.address: Value = None
        """On the device, the address of the encoded map, which is a kernel parameter."""
        self.promotion = 128
        """The bytes that the L2 fetches from DRAM together."""
        self.read_once: Value = None
        """On the device, whether the L2 is to evict what is loaded before anything else."""

    def encode(self) -> Any:
        """Make the tensor map, on the host."""
        memory, size = self.memory, self.memory.dtype.size
        extents = [Int64(at_least_one(group.size)) for group in self.groups]
        pitches = [
            Int64(memory.pitch(group) * size if group.extents else ALIGNMENT)
            for group in self.groups[1:]
        ]
        encoded = tensor_map.create_tensor_map_tiled(
            imax(memory.address, ALIGNMENT),  # An empty tensor's address is null.
            _RAW[size],
            extents,
            [at_least_one(pitch // ALIGNMENT) for pitch in pitches],
            [self.width // size, self.lines, *(1 for _ in self.groups[2:])],
            swizzle=tensor_map.TensorMapSwizzle[f"s{self.width}b"],
            l2_promotion=tensor_map.TensorMapL2Promotion[f"l2_{self.promotion}b"],
        )
        spans = ((n - 1) * pitch for n, pitch in zip(extents[1:], pitches, strict=True))
        with when(sum(spans, extents[0] * size) < _SMALL_TENSOR):
            _clear_bit(Int64(encoded.get_ptr().toint()), _BIT_OF_LARGE_TENSORS)
        # The DSL takes a kernel argument's box for a constant, and ours may be sized at launch.
        return dataclasses.replace(encoded, box_dims=())

    def bind(self, encoded: Any) -> None:
        self.address = Int64(encoded.get_ptr().toint())

    def warm(self) -> None:
        ptx("prefetch.tensormap [%0];", (), self.address)

    def _request(self, code: str, address: Value, box: Sequence[Value], *others: Value) -> None:
        """In `code`, `{box}` is the map with the position, and `%0`, `%1`, ... are `others`."""
        rank, first = len(self.groups), len(others)
        position = ", ".join(f"%{first + 1 + axis}" for axis in range(rank))
        code = code.format(rank=f"{rank}d", box=f"[%{first}, {{ {position} }}]")
        ptx(code, (), *others, address, *map(Int32, box[:rank]))

    def _fetch(
        self, name: str, operands: str, address: Value, box: Sequence[Value], *others: Value
    ) -> None:
        """Lines that several SMs read take no policy: even `evict_normal` slows them greatly."""
        address = self.address if address is None else address
        if self.read_once is not None:
            with when(self.read_once):
                policy = ptx("createpolicy.fractional.L2::evict_first.b64 %0;", Int64)
                code = f"{name}.L2::cache_hint {operands}, %{len(others)};"
                self._request(code, address, box, *others, policy)
        with when(self.read_once is None or self.read_once == 0):
            self._request(f"{name} {operands};", address, box, *others)

    def load(
        self,
        target: Value,
        box: Sequence[Value],
        barrier: cute.Pointer,
        ctas: int = 1,
        address: Value = None,
    ) -> None:
        """Load a box, multicast to the same address in each of the cluster's first `ctas`.

        `address` is that of another map of the same rank, where the GPU chooses between the two.
        """
        name = "cp.async.bulk.tensor.{rank}.shared::cluster.global.mbarrier::complete_tx::bytes"
        operands = "[%0], {box}, [%1]"
        if ctas > 1:
            name, operands = f"{name}.multicast::cluster", f"{operands}, {(1 << ctas) - 1}"
        self._fetch(name, operands, address, box, Int32(target), Int32(barrier.toint()))

    def prefetch(self, box: Sequence[Value], address: Value = None) -> None:
        self._fetch("cp.async.bulk.prefetch.tensor.{rank}.L2.global", "{box}", address, box)

    def store(self, source: Value, box: Sequence[Value]) -> None:
        code = "cp.async.bulk.tensor.{rank}.global.shared::cta.bulk_group {box}, [%0];"
        self._request(code, self.address, box, Int32(source))
