"""`tcgen05` in Hopper's instructions, written from the PTX ISA's tables and not from our encoders.

Tensor memory is global memory. An MMA decodes its descriptors as it runs, fetches each element
through them, and multiplies in TF32, which holds every operand exactly, even once it is scaled.
"""

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from fusewright.backends.cute.device.bits import decode
from fusewright.backends.cute.device.control import loop, ptx, select, when
from fusewright.backends.cute.device.memory import in_cta, load_words, store_words
from fusewright.backends.cute.gemm.device.tcgen05 import TensorCores
from fusewright.ir.dtypes import BF16, E4M3, E5M2, F16, I8, I32, U8

SLOTS, SLOT_BYTES = 160, 128 * 512 * 4
E2M1_HALVES = 0xC8643210 - (1 << 32)
"""Twice the magnitude of each code, in a nibble."""
MMA = (
    "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
    "{ %0, %1, %2, %3 }, { %4, %5, %6, %7 }, { %8, %9 }, { %10, %10, %10, %10 };"
)


def field(word, first, count):
    return word >> first & (1 << count) - 1


def element_address(matrix, transposed, line, byte, size):
    """Of the canonical layouts, for `byte` bytes along the depth."""
    low, high = map(Int32, matrix)
    start, leading, stride = (field(*at, 14) << 4 for at in ((low, 0), (low, 16), (high, 0)))
    mode = field(high, 29, 3)
    shift = select(mode == 0, 4, 8 - (mode >> 1))
    along, across = line * size, byte >> size - 1
    k_major = (line >> 3) * stride + ((line & 7) << shift) + byte
    mn_major = (along >> shift) * leading + (across >> 3) * stride + ((across & 7) << shift)
    address = start + select(transposed != 0, mn_major + (along & (1 << shift) - 1), k_major)
    return address ^ (address >> 3 & (1 << shift) - 16)


class SoftwareCores(TensorCores):
    def __init__(self, ctas):
        super().__init__(ctas)
        array = f".global .align 16 .b8 tensor_memory[{SLOTS * SLOT_BYTES}];"
        base = ptx(f"{{ {array} mov.u64 %0, tensor_memory; }}", Int64, pure=False)
        slot = cute.arch.block_idx()[0] if ctas > 1 else cute.arch.smid()
        self.memory, self.lane = base + Int64(slot) * SLOT_BYTES, cute.arch.lane_idx()

    def cell(self, address, lane, column, rank=0):
        lane, column = (address >> 16) + lane, (address & 0xFFFF) + column
        return self.memory + Int64(rank * SLOT_BYTES + (lane * 512 + column) * 4)

    def read(self, cell):
        return ptx("ld.global.cg.b32 %0, [%1];", Int32, cell, pure=False)

    def allocate(self, slot, columns):
        """At the far end, so that an address which forgets its base goes wrong."""
        assert columns in (32, 64, 128, 256, 512)
        store_words("shared", slot, I32, 1, [Int32(512 - columns)])

    def free(self, address, columns):
        pass

    def fence_before_sync(self):
        ptx("fence.acq_rel.gpu;", ())

    fence_after_sync = fence_before_sync

    def await_loads(self):
        pass

    def commit(self, barrier):
        self.fence_before_sync()
        cute.arch.sync_warp()
        with when(self.lane < self.ctas):
            there = in_cta(barrier, self.lane) if self.ctas > 1 else barrier
            ptx("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];", (), there)

    def load(self, address, columns):
        """A warp reads nothing but NaN outside its own quarter."""
        allowed = address >> 21 == cute.arch.warp_idx() & 3
        first = self.cell(address, self.lane >> 2, 2 * (self.lane & 3))
        return [
            select(allowed, self.read(first + (lane * 512 + group + column) * 4), -1)
            for group in range(0, columns, 8)
            for lane in (0, 8)
            for column in (0, 1)
        ]

    def shared(self, address, rank, dtype):
        own = rank if self.ctas > 1 else cute.arch.block_idx_in_cluster()
        return load_words("shared::cluster", in_cta(address, own), dtype)[0]

    def copy_scales(self, address, matrix):
        for turn in loop(0, 16 * self.ctas):
            rank, quarter, word = turn >> 4, turn >> 2 & 3, turn & 3
            bits = self.shared(element_address(matrix, 0, self.lane, 4 * word, 1), rank, I32)
            cell = self.cell(address, 32 * quarter + self.lane, word, rank)
            store_words("global", cell, I32, 1, [bits])
        self.fence_before_sync()
        cute.arch.sync_warp()

    def element(self, kind, descriptor, side, matrix, rank, line, k):
        size, form = 2 if kind == "f16" else 1, field(descriptor, 7 + 3 * side, 3)
        byte = k >> 1 if kind.startswith("mxf4") else k * size
        address = element_address(matrix, field(descriptor, 15 + side, 1), line, byte, size)
        bits = self.shared(address, rank, F16 if size == 2 else U8)
        if kind.startswith("mxf4"):
            code = bits >> 4 * (k & 1)
            value = Float32(Int32(E2M1_HALVES) >> 4 * (code & 7) & 15)
            return select(form == 1, select(code & 8 != 0, -value, value) * 0.5, float("nan"))
        types = {"f16": (F16, BF16), "i8": (U8, I8)}.get(kind, (E4M3, E5M2))
        return select(form == 0, *(Float32(decode(bits, dtype)) for dtype in types))

    def scale(self, kind, descriptor, side, address, rank, quarter, line, k):
        byte = field(descriptor, 4 if side else 29, 2) + (k >> (4 if "block16" in kind else 5))
        cell = self.cell(address, 32 * quarter + (line & 31), line >> 5, rank)
        bits = self.read(cell) >> 8 * byte & 255
        power = select(bits == 255, -1, select(bits == 0, 1 << 22, bits << 23)).bitcast(Float32)
        return select(field(descriptor, 23, 1) == 1, power, decode(bits & 127, E4M3))

    def multiply(self, mma, descriptor, sums, matrices, scales, *, adds):
        kind, descriptor = mma.kind, Int32(descriptor)
        rows, cols = field(descriptor, 24, 5) << 4, field(descriptor, 17, 6) << 3
        depth = 16 if kind == "f16" else 64 if kind.startswith("mxf4") else 32
        group, member, held = self.lane >> 2, self.lane & 3, cols >> self.ctas - 1

        def operand(side, rank, top, holder, line, whole, k):
            value = self.element(kind, descriptor, side, matrices[side], holder, line, k)
            if scales:
                value *= self.scale(kind, descriptor, side, scales[side], rank, top >> 5, whole, k)
            return value.bitcast(Int32)

        def add(first, terms, overwrite):
            for term, offset in zip(terms, (0, 1, 8 * 512, 8 * 512 + 1), strict=True):
                cell, whole = first + 4 * offset, kind == "i8"
                if not adds:
                    store_words("global", cell, I32, 1, [Int32(0)], overwrite)
                code = f"red.global.add.{'s32' if whole else 'f32'} [%0], %1;"
                ptx(code, (), cell, Int32(term) if whole else term)

        # Each quarter of the lanes has its own copy of B's scales.
        height = 32 if scales else 64
        for band in loop(0, rows, height):
            rank, band = band >> 7, band & 127
            tops = [band + skip for skip in range(0, height, 16)]
            for start in loop(0, depth, 8):
                ks = start + member, start + member + 4
                lines = [(top + group, top + group + 8) for top in tops]
                a = [
                    [operand(0, rank, band, rank, r, r, k) for k in ks for r in rs] for rs in lines
                ]
                for left in loop(0, cols, 8):
                    col = left + group
                    holder = select(col >= held, 1, 0)
                    b = [operand(1, rank, band, holder, col - holder * held, col, k) for k in ks]
                    for top, words in zip(tops, a, strict=True):
                        terms = ptx(MMA, (Float32,) * 4, *words, *b, Float32(0), pure=False)
                        add(
                            self.cell(sums, top + group, left + 2 * member, rank), terms, start == 0
                        )


def packed(op, *operands):
    """`ops.packed`, one half at a time."""
    code = f"{op}.f32 {', '.join(f'%{number}' for number in range(len(operands) + 1))};"
    return [ptx(code, Float32, *map(Float32, half)) for half in zip(*operands, strict=True)]
