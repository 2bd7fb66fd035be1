"""Our layouts and descriptors for `tcgen05` are those that NVIDIA's own atoms have."""

import itertools
import math
import re
from types import SimpleNamespace as Stub

import cutlass
import cutlass.cute as cute
import cutlass.utils.blockscaled_layout as scaled
import pytest
from cutlass.cute.nvgpu import OperandMajorMode, tcgen05, warpgroup

from fusewright.backends.cute.gemm.device.descriptors import operand_layout
from fusewright.backends.cute.gemm.device.issuer import Issuer
from fusewright.backends.cute.gemm.device.tcgen05 import (
    FRAGMENT,
    Mma,
    matrix_descriptor,
    register_of,
)
from fusewright.ir.dtypes import BF16, E4M3, E5M2, F16, I8

OPTIONS = "--gpu-arch sm_100a --divmod-semantics=python"
ADDRESSES = 0x400, 0x8400
TYPES = {
    BF16: cutlass.BFloat16,
    F16: cutlass.Float16,
    E4M3: cutlass.Float8E4M3FN,
    E5M2: cutlass.Float8E5M2,
    I8: cutlass.Int8,
}


def staged(address, dtype, shape, major, held):
    """NVIDIA's layout of a stage in which every `held` lines lie together."""
    width = 128 if major == "k" else math.gcd(128, held * dtype.size)
    kind = getattr(warpgroup.SmemLayoutAtomKind, f"{major.upper()}_SW{width}")
    layout = cute.tile_to_shape(warpgroup.make_smem_layout_atom(kind, TYPES[dtype]), shape, (1, 0))
    space = cutlass.AddressSpace.smem
    pointer = cute.make_ptr(TYPES[dtype], cutlass.Int32(address), space, assumed_align=512)
    return cute.make_tensor(cute.recast_ptr(pointer, layout.inner), layout.outer)


def test_the_fragment_is_the_layout_of_the_load():
    """The atom gives each thread's register as a cell among 16 lanes, counted along the lane."""
    cells = {}

    @cute.jit(preprocess=False)
    def read_layouts():
        for columns in (16, 32):
            op = tcgen05.Ld16x256bOp(tcgen05.Repetition(columns // 8))
            layout = cute.make_copy_atom(op, cutlass.Float32).layout_dst_tv
            assert cute.size(layout) == 16 * columns
            for thread, register in itertools.product(range(32), range(columns // 2)):
                cells[columns, thread, register] = divmod(layout((thread, register)), columns)

    cute.compile(read_layouts, options=OPTIONS)
    assert cells == {
        (columns, lane, register_of(row, column)): (
            FRAGMENT.row(lane, row),
            FRAGMENT.col(lane, column),
        )
        for columns in (16, 32)
        for lane in range(32)
        for row in range(FRAGMENT.rows_per_thread)
        for column in range(columns // FRAGMENT.lanes_per_row)
    }


def atom(types, majors, blocks, width):
    modes = [OperandMajorMode.K if major == "k" else OperandMajorMode.MN for major in majors]
    group = tcgen05.CtaGroup.TWO if blocks == 2 else tcgen05.CtaGroup.ONE
    rest = (128 * blocks, width, 32 // types[0].size), group, tcgen05.OperandSource.SMEM, *modes
    a, b = map(TYPES.get, types)
    if types[0] == I8:
        return tcgen05.MmaI8Op(a, *rest)
    if types[0].size == 1:
        return tcgen05.MmaF8F6F4Op(a, b, cutlass.Float32, *rest)
    return tcgen05.MmaF16BF16Op(a, cutlass.Float32, *rest)


def operands_of(name, folder):
    """The constant operands of each such instruction of `tcgen05`."""
    known, found = {}, []
    for line in next(folder.glob("*.ptx")).read_text().splitlines():
        if move := re.search(r"mov\.b\d+\s+(%r\w+), (-?\d+);", line):
            known[move[1]] = int(move[2]) % 2**64
        elif f"tcgen05.{name}." in line:
            found.append([known[register] for register in re.findall(r"%r\w+", line)])
    return found


@pytest.mark.parametrize(
    ("types", "majors", "blocks", "width", "parts"),
    [
        ((BF16, BF16), ("k", "k"), 1, 256, 1),
        ((F16, F16), ("mn", "mn"), 2, 256, 1),
        ((BF16, BF16), ("k", "mn"), 2, 192, 1),
        ((BF16, BF16), ("mn", "mn"), 2, 192, 2),
        ((E5M2, E4M3), ("k", "k"), 1, 16, 1),
        ((E4M3, E5M2), ("k", "k"), 2, 64, 1),
        ((I8, I8), ("k", "k"), 1, 128, 1),
    ],
)
def test_descriptors(tmp_path, types, majors, blocks, width, parts):
    """NVIDIA's MMA is given our stages, at fixed addresses, and its descriptors fold to numbers."""
    size, extents = types[0].size, (128, width // blocks)
    held = extents[0], extents[1] // parts

    @cute.kernel(preprocess=False)
    def kernel():
        mma, fragments = cute.make_tiled_mma(atom(types, majors, blocks, width)), []
        for side, make in enumerate((mma.make_fragment_A, mma.make_fragment_B)):
            shape = extents[side], 128 // size
            stage = staged(ADDRESSES[side], types[side], shape, majors[side], held[side])
            fragments.append(make(cute.tiled_divide(stage, (extents[side], 32 // size))))
        sums = mma.make_fragment_C(mma.partition_shape_C((128 * blocks, width)))
        for k in range(4):
            cute.gemm(mma, sums, *(x[None, None, k] for x in fragments), sums)

    @cute.jit(preprocess=False)
    def launch():
        kernel().launch(grid=(blocks, 1, 1), block=(32, 1, 1), cluster=(blocks, 1, 1))

    cute.compile(launch, options=f"{OPTIONS} --keep-ptx --dump-dir={tmp_path}")

    def ours(side, k):
        layout, step = operand_layout(majors[side], size, held[side])
        low, high = matrix_descriptor(ADDRESSES[side] + k * step, *layout)
        return high % 2**32 << 32 | low

    names, transposed = [dtype.name for dtype in types], [major == "mn" for major in majors]
    instruction = Mma((128 * blocks, width), names, transposed).descriptor()
    # NVIDIA's integer sums saturate. Ours wrap, as the reference's do.
    instruction |= (types[0] == I8) << 3
    assert [found[1:4] for found in operands_of("mma", tmp_path)] == [
        [ours(0, k), ours(1, k), instruction] for k in range(4)
    ]


@pytest.mark.parametrize(
    ("element", "scale", "block", "blocks"),
    [("e2m1x2", "e4m3", 16, 2), ("e2m1x2", "e8m0", 32, 1), ("e5m2", "e8m0", 32, 2)],
)
def test_block_scales(tmp_path, element, scale, block, blocks):
    """NVIDIA's copies and MMAs for a stage of 128 by 256, with B's scales at column 64."""
    fp4, group = element == "e2m1x2", [tcgen05.CtaGroup.ONE, tcgen05.CtaGroup.TWO][blocks - 1]
    tile, source = (128 * blocks, 256, 256 if fp4 else 128), tcgen05.OperandSource.SMEM
    dtype = cutlass.Float4E2M1FN if fp4 else cutlass.Float8E5M2
    factor = cutlass.Float8E4M3FN if scale == "e4m3" else cutlass.Float8E8M0FNU
    shape, major = (*tile[:2], tile[2] // 4), OperandMajorMode.K

    def at(space, kind, address, layout):
        return cute.make_tensor(cute.make_ptr(kind, address, space, assumed_align=16), layout)

    @cute.kernel(preprocess=False)
    def kernel():
        if not fp4:
            op = tcgen05.MmaMXF8F6F4Op(dtype, dtype, shape, group, source, major, major)
        elif scale == "e4m3":
            op = tcgen05.MmaMXF4NVF4Op(factor, shape, group, source)
        else:
            op = tcgen05.MmaMXF4Op(shape, group, source)
        mma, operands, spaces = cute.make_tiled_mma(op), [], cutlass.AddressSpace
        sums = mma.make_fragment_C(mma.partition_shape_C(tile[:2]))
        for side, name in enumerate("ab"):
            extent = tile[side] // blocks
            lines = tcgen05.make_smem_layout_atom(tcgen05.SmemLayoutAtomKind.K_SW128, dtype)
            pointer = cute.make_ptr(dtype, 0x4000, spaces.smem, assumed_align=1024)
            outer = cute.tile_to_shape(lines.outer, (extent, tile[2]), (1, 0))
            stage = cute.make_tensor(cute.recast_ptr(pointer, lines.inner), outer)
            make = getattr(mma, f"make_fragment_{name.upper()}")
            staged = getattr(scaled, f"make_smem_layout_sf{name}")(mma, tile, block, 1)
            staged = cute.slice_(staged, (None, None, None, 0))
            cells = getattr(scaled, f"make_tmem_layout_sf{name}")(mma, tile, block, staged)
            cells = at(spaces.tmem, factor, 64 * side, cells)
            operands.append([make(cute.tiled_divide(stage, (extent, shape[2]))), cells])

            ends = (
                cute.filter_zeros(at(spaces.smem, factor, 0x400, staged)),
                cute.filter_zeros(cells),
            )
            copy = cute.make_copy_atom(tcgen05.Cp4x32x128bOp(group), factor)
            copy = tcgen05.make_s2t_copy(copy, ends[1])
            chunks = tcgen05.get_s2t_smem_desc_tensor(copy, copy.get_slice(0).partition_S(ends[0]))
            cute.copy(copy, chunks, copy.get_slice(0).partition_D(ends[1]))
        for k in range(4):
            cute.gemm(mma, sums, *([x[None, None, k] for x in side] for side in operands), sums)

    @cute.jit(preprocess=False)
    def launch():
        kernel().launch(grid=(blocks, 1, 1), block=(32, 1, 1), cluster=(blocks, 1, 1))

    cute.compile(launch, options=f"{OPTIONS} --keep-ptx --dump-dir={tmp_path}")
    words, depth = tile[2] // block // 4, block // 2 if fp4 else block
    left, right = (Stub(codes=Stub(block=depth, chunks=count)) for count in (1, 2))
    issuer = Stub(left=left, right=right, memory=Stub(scales=lambda _, side: 64 * (side is right)))
    mma = Mma(tile[:2], (element, element), scale=scale)
    for k, (*_, instruction, a, b) in zip(range(4), operands_of("mma", tmp_path), strict=True):
        columns, byte = Issuer._scales(issuer, 0, 0, k)
        # The top bits of NVIDIA's addresses repeat the byte. The ISA has it in the descriptor.
        assert (instruction, [a & 0xFFFF, b & 0xFFFF]) == (mma.descriptor(byte), columns)

    # In shared memory NVIDIA has all words of 128 lines together. One line needs no leading offset.
    low, high = matrix_descriptor(0x400, 0, 16, 128)
    assert operands_of("cp", tmp_path) == [
        [64 * side + 4 * (word * count + chunk), high << 32 | low + 32 * (chunk * words + word)]
        for side, count in enumerate((1, 2))
        for word in range(words)
        for chunk in range(count)
    ]
