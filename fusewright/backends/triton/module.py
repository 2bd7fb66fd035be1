"""What the modules of all skeletons share: the frame of their text, and stores outside any row."""

from __future__ import annotations

from collections.abc import Iterable

from fusewright.backends.body import indent, items, parameters
from fusewright.backends.triton.tile import Tile, type_name
from fusewright.ir.dtypes import FP8
from fusewright.ir.errors import FusewrightError
from fusewright.ir.kernels import Fill, Kernel, MemoryOp, Store
from fusewright.ir.target import Target

_FILL_LANES = 256


def require_types(kernel: Kernel, target: Target) -> None:
    for value in () if target.has_fp8 else kernel.body:
        if value.dtype in FP8:
            raise FusewrightError(
                f"This function uses torch.{value.dtype.torch_name}, which {target.name} lacks. "
                "Use 16-bit floats or int8, or a GPU from sm89 on."
            )


def _address_type(op: MemoryOp) -> str:
    return "float32" if op.buffer.role == "scalar" else "int64"


def _on_device(lines: Iterable[str]) -> list[str]:
    return indent(line.replace("ceil_div(", "ops.ceil_div(") for line in lines)


def module(tile: Tile, programs: str, warps: int, stages: int) -> str:
    """`programs` spells the size of the grid."""
    kernel = tile.kernel
    groups = parameters(kernel, _address_type, "int64")
    typed = [", ".join(f"{name}: tl.{kind}" for name, kind in group) for group in groups]
    pointers = [
        f"{name} = ops.pointer({name}, {type_name(op.dtype)})"
        for op, name in tile.accesses.items()
        if op.buffer.role != "scalar"
    ]
    functions = [
        line
        for (names, *code), name in tile.functions.items()
        for line in ("@ops.device", f"def {name}({names}):", *_on_device(code), "", "")
    ]
    lines = [
        f'"""The {kernel.skeleton} skeleton, as emitted by Fusewright."""',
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
        f"    {', '.join(['*_', *kernel.signature.symbols, 'sm_count'])} = arguments",
        f"    return max(1, {programs})",
        *["", ""],
        *functions,
        "@triton.jit",
        *items("def fused(", typed, "):"),
        *indent(pointers),
        "    program, programs = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)",
        *_on_device(tile.lines),
    ]
    return "\n".join(lines) + "\n"


def store_once(tile: Tile) -> list[Store]:
    """Write what belongs to no row, and return the other stores."""
    kernel = tile.kernel
    for store in filter(kernel.once_per_launch, kernel.stores):
        if isinstance(store, Fill) and store.over:
            with tile.walk(store.over, _FILL_LANES, store.operands, shared=True) as step:
                step.store([store])
        else:
            tile.store([store], tests=["program == 0"])
    return [store for store in kernel.stores if not kernel.once_per_launch(store)]
