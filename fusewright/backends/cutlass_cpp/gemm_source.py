"""The source of a GEMM kernel."""

from __future__ import annotations

from collections.abc import Iterator

from fusewright.backends import tiles
from fusewright.backends.body import edge_names, indent, size_text
from fusewright.backends.cutlass_cpp.body import (
    Block,
    constants,
    function,
    getter,
    kind_of,
    source,
)
from fusewright.backends.cutlass_cpp.columns import Columns, Run
from fusewright.backends.cutlass_cpp.gemm_variants import (
    is_k_major,
    is_paired,
    shared_bytes,
    staged_scales,
)
from fusewright.ir.dtypes import E2M1X2
from fusewright.ir.graph import Node
from fusewright.ir.program import (
    AT,
    DEPTH_AT,
    PAIR,
    GemmSchedule,
    Kernel,
    extent_of,
    in_role,
)

_CHUNK = 8
"""Neighbouring sums that a thread has."""
_ROWS_APART = 8
"""A block that is any taller has several rows in one thread."""


def _pair_size(kernel: Kernel) -> int:
    """Where anything is paired, the body counts two columns for each of the GEMM's."""
    return 1 + any(PAIR.name in names for names in kernel.varies.values())


def _stretch(kernel: Kernel) -> int:
    return 1 if is_paired(kernel) else _pair_size(kernel)


class _Epilogue(Block):
    def __init__(self, kernel: Kernel) -> None:
        self.pair_size = _pair_size(kernel)
        cols = (*kernel.cols, *[PAIR] * (self.pair_size - 1))
        flats = {kernel.batch: "at.batch", kernel.rows: "at.rows()"}
        flats |= {(a,): f"at.{n}_tile" for a, n in zip(kernel.tiles, ("row", "col"), strict=False)}
        super().__init__(kernel, flats, Columns(cols, _CHUNK * _stretch(kernel)))

    def folds(self, reduction: Node) -> list[bool]:
        """Whether it is over the rows, and whether over the columns."""
        groups = self.kernel.rows, self.kernel.cols
        return [bool(set(group) & set(reduction.attrs["over"])) for group in groups]

    def skeleton_value(self, node: Node) -> str | None:
        kernel = self.kernel
        if node.op == "dot":
            return f"at.sums[{kernel.find('dot').index(node)}]"
        if node.op == "load" and "over" in node.attrs:
            loop = Block(kernel, {node.attrs["over"]: "flat"}, outer=self)
            term = loop.as_lambda("u64 flat", loop.load(node, ["at.rows_inside()"]))
            return f"fold<{kind_of(node)}>({size_text(extent_of(node.attrs['over']))}, {term})"
        if node.op == "load" and kernel.varies[node] & {axis.name for axis in kernel.rows}:
            return self.load(node, ["at.rows_inside()"])
        if node.op == "block_reduce":
            height, width = tiles.block_shape(kernel, node)
            shape = f"{height}, {width * self.pair_size}, {self.pair_size}"
            return f"at.reduce_block<{kind_of(node)}, {shape}>({self.value(node.operand)})"
        if node.op == "reduce":
            shape = f"{', '.join(map(str, self.folds(node))).lower()}, {self.pair_size}"
            return f"at.partial<{kind_of(node)}, {shape}>({self.value(node.operand)})"
        return None

    def write(self, stores: list[Node]) -> None:
        """Everything is read before anything is written, so a store may replace what was loaded."""
        kernel = self.kernel
        for operand in (operand for edge in stores for operand in edge.operands):
            self.value(operand)
        for edge in stores:
            run, masks, value = self.columns.run(kernel, edge), [], edge.operands[0]
            over_rows, over_cols = self.folds(value) if value.op == "reduce" else (False, False)
            once = () if kernel.offsets else kernel.batch
            if over_rows:
                masks.append("at.leads_rows()")
            else:
                once += kernel.rows
            if over_cols:
                run, masks = Run((), 1, self.columns.chunk), [*masks, "at.leads_cols()"]
            else:
                once += kernel.cols
            self.store(edge, run, masks, once)


def _matrix(kernel: Kernel, edge: Node) -> str:
    name, (_, outer, *batch) = edge_names(kernel)[edge], tiles.operand_packing(kernel, edge).groups
    pitches = (f"{name}_{g[-1].name}" if g else "0" for g in (outer, *(batch or [()])))
    return f"{{{name}, {', '.join(pitches)}}}"


def _scale_word(kernel: Kernel, dot: Node, role: str) -> list[str]:
    """Lines that return the scales of one row or column from `depth` on, as a word."""
    scale = in_role(dot, role)
    assert scale is not None
    own = kernel.operands[dot.operands["ab".index(role)]]
    block = Block(kernel, {kernel.batch: "batch", own: "line"})
    name, (across, along) = block.edges[scale], scale.attrs["block"]
    position = "".join(map(block.value, scale.operands))
    index = f"depth / {along}"
    along_depth = f"swizzled({position}, {index})" if scale.attrs.get("swizzled") else f"({index})"
    offset = block.offset(scale, {AT: f"({position} / {across})", DEPTH_AT: along_depth})
    if "codes" not in scale.attrs:
        return [*block.lines, f"return to_bits(load({name}, {offset}, true));"]
    left = f"ceil_div(this->depth(), {along}) - {index}"
    return [*block.lines, f"return scale_bytes({name} + {offset}, {name}_{DEPTH_AT.name}, {left});"]


def _operands(kernel: Kernel) -> Iterator[str]:
    dots = kernel.find("dot")
    yield f"Matrix a() const {{ return {_matrix(kernel, dots[0].operands[0])}; }}"
    weights = ", ".join(_matrix(kernel, dot.operands[1]) for dot in dots)
    yield f"Values<Matrix, {len(dots)}> b() const {{ return {{{{{weights}}}}}; }}"
    if edge := kernel.offsets:
        block = Block(kernel, {})
        offset = block.offset(edge, {kernel.batch[0]: "group"})
        load = f"return load({block.edges[edge]}, {offset}, true);"
        yield from function("FW_DEVICE int offset(int group)", [load])
    where = "u32 batch, u32 line, u32 depth"
    if in_role(dots[0], "a"):
        yield from function(f"FW_DEVICE u32 scale_a({where})", _scale_word(kernel, dots[0], "a"))
    if in_role(dots[0], "b"):
        lines = []
        for part, dot in enumerate(dots[:-1]):
            lines += [f"if (part == {part}) {{", *indent(_scale_word(kernel, dot, "b")), "}"]
        lines += _scale_word(kernel, dots[-1], "b")
        yield from function(f"FW_DEVICE u32 scale_b(int part, {where})", lines)


def _schedule(kernel: Kernel, schedule: GemmSchedule, *, fills: bool) -> Iterator[str]:
    dots, scales = kernel.find("dot"), staged_scales(kernel, schedule)
    a, b = dots[0].operands[:2]
    coded = [scale for scale in dots[0].operands[2:] if "codes" in scale.attrs]
    types = [scale.attrs["codes"][0] for scale in coded] or [a.dtype.name, b.dtype.name]
    yield f"using ElementA = {types[0]}; using ElementB = {types[1]};"
    yield f"using Accumulator = {dots[0].dtype};"
    if coded:
        block = coded[0].attrs["block"][1] * (1 + (types[0] == E2M1X2.name))
        yield f"using Scale = {coded[0].attrs['codes'][1]}; {constants('int', ScaleBlock=block)}"
    yield constants(
        "int",
        TileRows=schedule.tile[0],
        TileCols=schedule.tile[1],
        Parts=len(dots),
        WarpCols=schedule.subtile,
        Stretch=_stretch(kernel),
    )
    yield constants(
        "int",
        Stages=schedule.stages,
        SharedBytes=shared_bytes(kernel, schedule),
        Band=schedule.band,
    )
    yield constants("int", ScaleGrainB=scales.grain_of_b, ScaleWords=scales.words)
    promotes = kernel.promotes and not coded
    yield constants("bool", ScalesA=scales.of_a, ScalesInMma=bool(coded), Promotes=promotes)
    yield constants(
        "bool",
        PingPong=schedule.pingpong,
        KMajorA=is_k_major(kernel, a),
        KMajorB=is_k_major(kernel, b),
    )
    tall = bool(tiles.reduces_over_rows(kernel)) or tiles.largest_block(kernel)[0] > _ROWS_APART
    yield constants("bool", Grouped=bool(kernel.offsets), AllRows=tall, Fills=fills)


def gemm_source(kernel: Kernel, schedule: GemmSchedule) -> str:
    fills = [edge for edge in kernel.stores if kernel.for_whole_launch(edge)]
    epilogue = _Epilogue(kernel)
    epilogue.write([edge for edge in kernel.stores if edge not in fills])
    functions = [
        getter("batches", extent_of(kernel.batch)),
        getter("rows", kernel.height),
        getter("cols", kernel.width * (1 + is_paired(kernel))),
        getter("depth", extent_of(kernel.depth)),
        *_operands(kernel),
        *function("FW_DEVICE void epilogue(const TilePatch<Schedule>& at)", epilogue.lines),
    ]
    if fills:
        launch = Block(kernel, {})
        for edge in fills:
            launch.fill(edge, "spread")
        functions += function(
            "FW_DEVICE void fill(Spread<kMultiplyingThreads> spread)", launch.lines
        )
    return source(kernel, "gemm", _schedule(kernel, schedule, fills=bool(fills)), functions)
