"""The two skeletons, as the source of a module around a kernel's body."""

from __future__ import annotations

import math

from fusewright.backends.body import indent, items, size_text
from fusewright.backends.triton.tile import Dim, Tile, filled, text, type_name
from fusewright.backends.triton.variants import STEP_BYTES, block_lanes, padded, split_blocks
from fusewright.ir import sizes
from fusewright.ir.chunks import WARP, row_reductions
from fusewright.ir.graph import Node
from fusewright.ir.program import (
    ALIGNMENT,
    AT,
    DEPTH_AT,
    PAIR,
    GemmSchedule,
    Kernel,
    RowSchedule,
    Variant,
    access_of,
    extent_of,
    in_role,
    position,
)
from fusewright.ir.sizes import Size

_PERSISTENT_PROGRAMS_PER_SM = 8
_FILL_LANES = 256


def _module(tile: Tile, programs: str, warps: int, stages: int) -> str:
    """The parameters are in the order that `Kernel` lays down."""
    kernel, parameters, pointers = tile.kernel, [], []
    for edge, name in tile.edges.items():
        by_value = access_of(edge).buffer.role == "scalar"
        strides = [(f"{name}_{axis.name}", "int64") for axis in kernel.strided(edge)]
        parameters.append([(name, "float32" if by_value else "int64"), *strides])
        pointers += [] if by_value else [f"{name} = ops.pointer({name}, {type_name(edge.dtype)})"]
    parameters += filter(None, [[(name, "int64") for name in kernel.symbols]])
    typed = [", ".join(f"{name}: tl.{kind}" for name, kind in line) for line in parameters]
    lines = [
        f'"""A {kernel.skeleton} kernel, emitted by Fusewright."""',
        "",
        "import triton",
        "import triton.language as tl",
        "",
        "from fusewright.backends.triton import ops",
        "from fusewright.ir.sizes import ceil_div",
        "",
        f"WARPS, STAGES = {warps}, {stages}",
        *["", ""],
        "def programs(*arguments):",
        f"    {', '.join(['*_', *kernel.symbols, 'sm_count'])} = arguments",
        f"    return max(1, {programs})",
        *["", ""],
        "@triton.jit",
        *items("def fused(", typed, "):"),
        *indent(pointers),
        "    program, programs = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)",
        *indent(line.replace("ceil_div(", "ops.ceil_div(") for line in tile.lines),
    ]
    return "\n".join(lines) + "\n"


def _store_once(tile: Tile) -> list[Node]:
    """Write what belongs to no row, and return the other stores."""
    kernel = tile.kernel
    for edge in filter(kernel.for_whole_launch, kernel.stores):
        if over := edge.attrs.get("over"):
            with tile.walk(over, _FILL_LANES, edge.operands, shared=True) as step:
                step.store([edge])
        else:
            tile.store([edge], tests=["program == 0"])
    return [edge for edge in kernel.stores if not kernel.for_whole_launch(edge)]


class _RowTile(Tile):
    def __init__(self, kernel: Kernel, variant: Variant, width: int) -> None:
        self.flat, blocks = split_blocks(kernel, kernel.cols)
        super().__init__(kernel, variant, 2 + len(blocks))
        self.width = width
        self.lanes = padded(extent_of(self.flat), width // block_lanes(kernel, kernel.cols))
        self.bind_blocks(blocks, 2)

    def fold(self, node: Node) -> str:
        """A reduction over more than the tile holds is a loop of its own."""
        kind, over = node.attrs["kind"], node.attrs["over"]
        if all(any(axis in dim.axes for dim in self.dims.values()) for axis in over):
            return super().fold(node)
        total = self.total(node)
        axes, lanes = (self.flat, self.lanes) if over[0] in self.flat else (over, self.width)
        with self.walk(axes, lanes, node.operands) as step:
            step.lines.append(f'{total} = ops.combine("{kind}", {total}, {step.fold(node)})')
        return total


def row_source(kernel: Kernel, variant: Variant) -> str:
    """A program takes a few rows: whole if a reduction ties them, or else a part of each."""
    schedule = variant.schedule
    assert isinstance(schedule, RowSchedule)
    launch = _RowTile(kernel, variant, schedule.threads_per_row * schedule.chunk)
    flat, lanes, rows = launch.flat, launch.lanes, schedule.rows_per_block
    own = [node for node in kernel.find("reduce") if node.attrs["over"][0] not in kernel.cols]
    # A reduction that all rows share is worth doing once for many of them.
    shared = [launch.value(node) for node in own if not kernel.varies[node]]
    stores = _store_once(launch)

    count = 1 if row_reductions(kernel) else sizes.blocks(extent_of(flat), lanes) or 1
    parts = str(count) if isinstance(count, int) else f"max(1, {size_text(count)})"
    blocks = text(sizes.blocks(kernel.height, rows)) + f" * {parts}" * (count != 1)
    block = "block" if shared else "program"
    each = f"for block in range(program, {blocks}, programs)"
    with launch.block(each if shared else f"if program < {blocks}") as tile:
        down, across = (block, "") if count == 1 else (f"{block} // {parts}", f"{block} % {parts}")
        tile.bind("rows", kernel.rows, 0, rows, f"{down} * {rows}", kernel.height)
        streams = schedule.hold == "global"
        if not streams:
            tile.bind("cols", flat, 1, lanes, across and f"{across} * {lanes}", extent_of(flat))
        wide = [edge for edge in stores if kernel.varies[edge] & {axis.name for axis in flat}]
        narrow = [edge for edge in stores if edge not in wide]
        for node in (node for edge in narrow for node in edge.operands):
            tile.value(node)
        if streams and wide:
            with tile.walk(flat, lanes, [node for edge in wide for node in edge.operands]) as step:
                step.store(wide)
        else:
            tile.store(wide)
        tile.store(narrow, flat, [f"{across} == 0"] if across else [])

    programs = f"min({blocks}, {_PERSISTENT_PROGRAMS_PER_SM} * sm_count)" if shared else blocks
    return _module(launch, programs, sizes.ceil_div(schedule.threads_per_row * rows, WARP), 1)


def _scale(step: Tile, edge: Node, side: Dim) -> str:
    """Of one step along the depth. One that all the columns share is loaded as a single value."""
    (across, along), dims = edge.attrs["block"], [side]
    at = {DEPTH_AT: f"start // {along}"}
    for index in edge.operands:
        where = index.attrs["value"]
        first = where - position(side.axes)
        aligned = isinstance(first, int) and math.gcd(first, across) % side.lanes == 0
        if side.place == 1 and aligned and not access_of(edge).among(side.axes):
            where, dims = sizes.symbol("tn") * side.lanes + first, []
        at[AT] = f"{text(where)} // {across}".removesuffix(" // 1")
    return step.load(edge, dims, at)


def _multiply(tile: Tile, sums: dict[Node, str], depth: str) -> None:
    """The mainloop. A last step that ends inside a vector is a loop of its own."""
    kernel, (a,), rows, cols = tile.kernel, tile.kernel.sides["a"], *tile.dims.values()
    lanes, length = STEP_BYTES // a.dtype.size, extent_of(kernel.depth)
    loops = [(f"0, {depth}", length, True)]
    if sizes.divide(length * a.dtype.size, ALIGNMENT) is None:
        whole = f"{text(depth)} // {lanes} * {lanes}"
        loops = [(f"0, {whole}", lanes, True), (f"{whole}, {depth}", length, False)]
    for bounds, end, vectors in loops:
        with tile.block(f"for start in range({bounds}, {lanes})") as step:
            dims = rows, step.bind("depth", kernel.depth, 1, lanes, "start", end)
            step.lines.append(f"left = {step.load(a, dims, {}, vectors)}")
            dims = cols, step.bind("depth", kernel.depth, 0, lanes, "start", end)
            for dot, name in sums.items():
                step.lines.append(f"right = {step.load(dot.operands[1], dims, {}, vectors)}")
                sides = (in_role(dot, "a"), rows), (in_role(dot, "b"), cols)
                scale = " * ".join(_scale(step, edge, side) for edge, side in sides if edge)
                step.lines += [f"scale = {scale}"] * bool(scale)
                given = f"left, right, {name}, {lanes}, {'scale' if scale else None}"
                step.lines.append(f"{name} = ops.accumulate({given})")


def _split_blocks(tile: Tile, first: str, end: Size | str, width: int) -> list[int]:
    """Give each axis of a block or a pair a dimension of its own, and return the tile's shape."""
    kernel = tile.kernel
    rows, down = split_blocks(kernel, kernel.rows)
    cols, across = split_blocks(kernel, kernel.cols)
    across += (PAIR,) * any(PAIR.name in names for names in kernel.varies.values())
    tall = tile.dims["rows"].lanes // block_lanes(kernel, kernel.rows)
    wide = width // block_lanes(kernel, kernel.cols)
    if down or across:
        tile.rank = 2 + len(down + across)
        tile.bind(
            "rows", rows, 0, tall, *(f"tm * {tall}", extent_of(rows)) if down else (first, end)
        )
        tile.bind_blocks(down, 1)
        tile.bind("cols", cols, 1 + len(down), wide, f"tn * {wide}", extent_of(cols))
        tile.bind_blocks(across, 2 + len(down))
    return [dim.lanes for dim in sorted(tile.dims.values(), key=lambda dim: dim.place)]


def gemm_source(kernel: Kernel, variant: Variant) -> str:
    """A program takes one tile. Each part has its own accumulator, and a pair shares one."""
    schedule, dots = variant.schedule, kernel.find("dot")
    assert isinstance(schedule, GemmSchedule)
    height, width = schedule.tile[0], schedule.tile[1] // kernel.parts
    tile = Tile(kernel, variant, 2)
    stores = _store_once(tile)

    down, across = sizes.blocks(kernel.height, height), sizes.blocks(kernel.width, width)
    batch, depth = extent_of(kernel.batch), size_text(extent_of(kernel.depth))
    if kernel.offsets:
        # Each group, and the rows before and after all of them, may add a tile.
        down, batch = down + batch + 2, 1
    programs = size_text(batch * down * across)
    tile.lines += [f"if program >= {programs}:", "    return"]
    grid = f"{size_text(down)}, {size_text(across)}, {schedule.band}"
    tile.lines.append(f"matrix, tm, tn = ops.place(program, {grid})")
    rows: tuple[str, Size | str] = f"tm * {height}", kernel.height
    if kernel.offsets:
        name, count = tile.edges[kernel.offsets], size_text(kernel.group_count)
        given = f"{name}, {name}_g, {count}, {size_text(kernel.height)}, tm, {height}"
        tile.lines.append(f"g, multiplies, first, end = ops.find_group({given})")
        tile.lines += ["if first >= end:", "    return"]
        rows, depth = ("first", "end"), f"multiplies * {text(depth)}"
    else:
        tile.unravel(kernel.batch, "matrix")
    # Adds 0. Where ptxas 12.8 can unroll the whole mainloop, it sometimes drops the MMAs.
    depth += " + program // programs"

    columns = kernel.operands[dots[0].operands[1]]
    pair = 1 + (PAIR in columns)
    tile.bind("rows", kernel.rows, 0, height, *rows)
    tile.bind("cols", columns, 1, pair * width, f"tn * {pair * width}", pair * kernel.width)
    sums = {dot: tile.fresh("sums") for dot in dots}
    tile.lines += [f"{sums[d]} = {filled((height, pair * width), 0, d.dtype)}" for d in dots]
    _multiply(tile, sums, depth)

    shape = _split_blocks(tile, *rows, width)
    if tile.rank > 2:
        shape[-1] = pair if PAIR in tile.dims else shape[-1]
        tile.lines += [f"{name} = tl.reshape({name}, {shape})" for name in sums.values()]
    tile.names.update(sums)
    tile.store(stores)
    return _module(tile, programs, 8 if math.prod(schedule.tile) >= 1 << 14 else 4, schedule.stages)
