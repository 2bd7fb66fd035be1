"""The source of a GEMM kernel."""

from __future__ import annotations

from collections.abc import Iterator
from typing import cast

from fusewright.backends import tiles
from fusewright.backends.body import access_names, indent, size_text
from fusewright.backends.cutlass_cpp.body import (
    Block,
    constants,
    function,
    getter,
    kind_of,
    source,
)
from fusewright.backends.cutlass_cpp.columns import Columns, Run
from fusewright.backends.cutlass_cpp.gemm.schedule import (
    Schedule,
    is_k_major,
    is_paired,
    shared_bytes,
    staged_scales,
)
from fusewright.backends.hardware import VECTOR_BYTES
from fusewright.ir.dtypes import E2M1X2
from fusewright.ir.kernels import (
    BlockReduce,
    Dot,
    Fill,
    GemmKernel,
    Load,
    Operand,
    Reduce,
    ReducingLoad,
    Side,
    Store,
    Value,
    extent_of,
)

_CHUNK = 8
"""The neighbouring accumulators that a thread has."""
_ROWS_APART = 8
"""A block that is any taller has several rows in one thread."""


def _pair_size(kernel: GemmKernel) -> int:
    """Where anything is paired, the body counts two columns for each of the GEMM's."""
    return 2 if kernel.pair else 1


def _stretch(kernel: GemmKernel) -> int:
    return 1 if is_paired(kernel) else _pair_size(kernel)


class _Epilogue(Block[GemmKernel]):
    def __init__(self, kernel: GemmKernel) -> None:
        self.pair_size = _pair_size(kernel)
        flats = {kernel.batch: "at.batch", kernel.m: "at.rows()"}
        if kernel.tiles:
            flats |= {(kernel.tiles.m,): "at.row_tile", (kernel.tiles.n,): "at.col_tile"}
        columns = Columns((*kernel.n, *kernel.pair_axes), _CHUNK * _stretch(kernel))
        super().__init__(kernel, flats, columns)

    def skeleton_value(self, node: Value) -> str | None:
        kernel = self.kernel
        match node:
            case Dot():
                return f"at.sums[{kernel.dots.index(node)}]"
            case ReducingLoad():
                loop = Block(kernel, {node.over: "flat"}, outer=self)
                term = loop.as_lambda("u64 flat", loop.load(node, ["at.rows_inside()"]))
                return f"reduce_terms<{kind_of(node)}>({size_text(extent_of(node.over))}, {term})"
            case Load() if kernel.varies_along(node, kernel.m):
                return self.load(node, ["at.rows_inside()"])
            case BlockReduce():
                m, n = tiles.block_shape(kernel, node)
                shape = f"{m}, {n * self.pair_size}, {self.pair_size}"
                return f"at.reduce_block<{kind_of(node)}, {shape}>({self.value(node.term)})"
            case Reduce():
                over = ", ".join(map(str, kernel.reduces_over(node))).lower()
                shape = f"{over}, {self.pair_size}"
                return f"at.partial<{kind_of(node)}, {shape}>({self.value(node.term)})"
        return None

    def write(self, stores: list[Store]) -> None:
        kernel = self.kernel
        self.compute(stores)
        for store in stores:
            run, masks, value = self.columns.run(kernel, store), [], store.value
            over_m, over_n = kernel.reduces_over(value) if isinstance(value, Reduce) else (0, 0)
            once = () if kernel.offsets else kernel.batch
            if over_m:
                masks.append("at.leads_rows()")
            else:
                once += kernel.m
            if over_n:
                run, masks = Run((), 1, self.columns.chunk), [*masks, "at.leads_cols()"]
            else:
                once += kernel.n
            self.store(store, run, masks, once)


def _matrix(kernel: GemmKernel, load: Load) -> str:
    name, (_, outer, *batch) = access_names(kernel)[load], tiles.operand_layout(kernel, load).groups
    pitches = (f"{name}_{g[-1].name}" if g else "0" for g in (outer, *(batch or [()])))
    return f"{{{name}, {', '.join(pitches)}}}"


def _scale_word(kernel: GemmKernel, operand: Operand) -> list[str]:
    """Lines that return the scales of one row or column from `first_k` on, as a word."""
    scales, (own, _) = operand.scales, kernel.operand_axes[operand.body]
    assert scales is not None
    block = Block(kernel, {kernel.batch: "batch", own: "line"})
    name, (across, along) = block.accesses[scales], scales.block
    mn = ""
    if scales.mn is not None:
        mn = f"i64({scales.mn})" if isinstance(scales.mn, int) else block.size(scales.mn)
        mn = mn if mn.isidentifier() else block.declare(block.fresh(), mn)
    index = f"first_k / {along}"
    along_k = f"swizzled({mn}, {index})" if scales.swizzled else f"({index})"
    offset = block.offset(scales, {scales.mn_block: f"({mn} / {across})", scales.k_block: along_k})
    if not scales.codes:
        return [*block.lines, f"return to_bits(ops::cast<f32>(load({name}, {offset}, true)));"]
    stride, left = f"{name}_{scales.k_block.name}", f"ceil_div(this->k(), {along}) - {index}"
    return [*block.lines, f"return scale_bytes({name} + {offset}, {stride}, {left});"]


class _Prologue(Block[GemmKernel]):
    """One operand over a `StagePatch`, whose columns run along the lines of a stage."""

    def __init__(self, kernel: GemmKernel, side: Side) -> None:
        mn = kernel.m if side == "a" else kernel.n
        lines, run = (mn, kernel.k) if is_k_major(kernel, side) else (kernel.k, mn)
        columns = Columns(run, VECTOR_BYTES // kernel.operand_dtype.size)
        super().__init__(kernel, {kernel.batch: "at.batch", lines: "at.rows()"}, columns)
        self.line_axes = lines

    def skeleton_value(self, node: Value) -> str | None:
        by_line = isinstance(node, Load) and self.kernel.varies_along(node, self.line_axes)
        return self.load(cast(Load, node), ["at.rows_inside()"]) if by_line else None


def _prologues(kernel: GemmKernel, side: Side) -> Iterator[str]:
    for part, operand in enumerate(kernel.operands(side)):
        block = _Prologue(kernel, side)
        result = block.value(operand.body)
        patch = f"const StagePatch<Element{side.upper()}>& at"
        signature = f"FW_DEVICE auto prologue_{side}(Part<{part}>, {patch})"
        yield from function(signature, [*block.lines, f"return {result};"])


def _operands(kernel: GemmKernel) -> Iterator[str]:
    (a,), weights = kernel.operands("a"), kernel.operands("b")
    if a.is_bare:
        yield f"Matrix a() const {{ return {_matrix(kernel, a.load)}; }}"
    else:
        yield from _prologues(kernel, "a")
    if weights[0].is_bare:
        matrices = ", ".join(_matrix(kernel, b.load) for b in weights)
        yield f"Values<Matrix, {len(weights)}> b() const {{ return {{{{{matrices}}}}}; }}"
    else:
        yield from _prologues(kernel, "b")
    if offsets := kernel.offsets:
        block = Block(kernel, {})
        offset = block.offset(offsets, {kernel.batch[0]: "group"})
        load = f"return load({block.accesses[offsets]}, {offset}, true);"
        yield from function("FW_DEVICE int offset(int group)", [load])
    where = "u32 batch, u32 line, u32 first_k"
    if a.scales:
        yield from function(f"FW_DEVICE u32 scale_a({where})", _scale_word(kernel, a))
    if weights[0].scales:
        lines = []
        for part, b in enumerate(weights[:-1]):
            lines += [f"if (part == {part}) {{", *indent(_scale_word(kernel, b)), "}"]
        lines += _scale_word(kernel, weights[-1])
        yield from function(f"FW_DEVICE u32 scale_b(int part, {where})", lines)


def _schedule(kernel: GemmKernel, schedule: Schedule) -> Iterator[str]:
    product, staged = kernel.products[0], staged_scales(kernel, schedule)
    a, b, _ = product
    codes = [scales.codes for scales in product.scales if scales.codes]
    types = [elements for elements, _ in codes] or [a.dtype.name, b.dtype.name]
    yield f"using ElementA = {types[0]}; using ElementB = {types[1]};"
    yield f"using Accumulator = {kernel.dots[0].dtype};"
    if codes:
        block = product.scales[0].block[1] * (2 if types[0] == E2M1X2.name else 1)
        yield f"using Scale = {codes[0][1]}; {constants('int', ScaleBlock=block)}"
    yield constants(
        "int",
        TileM=schedule.tile[0],
        TileN=schedule.tile[1],
        Parts=len(kernel.dots),
        WarpN=schedule.warp_n,
        Stretch=_stretch(kernel),
    )
    yield constants(
        "int",
        Stages=schedule.stages,
        SharedBytes=shared_bytes(kernel, schedule),
        RasterGroup=schedule.raster_group,
    )
    yield constants("int", ScaleGrainB=staged.grain_of_b, ScaleWords=staged.words)
    promotes = tiles.promotes(kernel) and not codes
    yield constants("bool", ScalesA=staged.of_a, ScalesInMma=bool(codes), Promotes=promotes)
    yield constants(
        "bool",
        PingPong=schedule.pingpong,
        KMajorA=is_k_major(kernel, "a"),
        KMajorB=is_k_major(kernel, "b"),
        PrologueA=not a.is_bare,
        PrologueB=not b.is_bare,
    )
    tall = bool(tiles.reductions_over_m(kernel)) or tiles.largest_block(kernel)[0] > _ROWS_APART
    fills = bool(kernel.find(Fill))
    yield constants("bool", Grouped=bool(kernel.offsets), AllRows=tall, Fills=fills)


def gemm_source(kernel: GemmKernel, schedule: Schedule) -> str:
    fills = kernel.find(Fill)
    epilogue = _Epilogue(kernel)
    epilogue.write([store for store in kernel.stores if store not in fills])
    functions = [
        getter("batches", extent_of(kernel.batch)),
        getter("m", kernel.m_extent),
        getter("n", kernel.n_extent * (2 if is_paired(kernel) else 1)),
        getter("k", kernel.k_extent),
        *_operands(kernel),
        *function("FW_DEVICE void epilogue(const TilePatch<Schedule>& at)", epilogue.lines),
    ]
    if fills:
        launch = Block(kernel, {})
        for fill in fills:
            launch.fill(fill, "spread")
        functions += function("FW_DEVICE void fill(Spread<kConsumerThreads> spread)", launch.lines)
    return source(kernel, "gemm", _schedule(kernel, schedule), functions)
