"""Put temporaries in the memory of donated arguments, as a gradient replaces a saved value."""

from __future__ import annotations

from dataclasses import replace

from fusewright.ir import sizes
from fusewright.ir.kernels import Buffer, Kernel, MemoryOp, Value, buffers_of, rebuild
from fusewright.ir.program import Program
from fusewright.passes.context import Context
from fusewright.passes.fusion.order import unsafe_in_place


def _moved(kernel: Kernel, old: tuple[Buffer, Buffer], new: Buffer) -> Kernel:
    def rule(value: Value) -> Value:
        if isinstance(value, MemoryOp) and value.buffer in old:
            index = value.access.index
            if value.buffer.shape != new.shape:
                index = sizes.ravel(index[:-1], value.buffer.shape[:-1]), index[-1]
            return replace(value, access=replace(value.access, buffer=new, index=index))
        return value

    return replace(kernel, stores=rebuild(kernel.stores, rule))


def _as_matrix(buffer: Buffer) -> Buffer:
    """With its leading axes as one, if they are evenly spaced."""
    if buffer.major != -1 or buffer.pitches is not None:
        return buffer
    return replace(buffer, shape=(sizes.product(buffer.shape[:-1]), *buffer.shape[-1:]))


def _sharing(program: Program, donor: Buffer, temporary: Buffer) -> Program | None:
    """The donor's layout is then known, so it takes a temporary's role under its own name."""
    flattens = len(donor.shape) == 2 < len(temporary.shape)
    shared = replace(_as_matrix(temporary) if flattens else temporary, name=donor.name)
    if replace(donor, role="temporary", pitches=None) != shared or donor.strides != shared.strides:
        return None
    first = next(n for n, k in enumerate(program.kernels) if temporary in buffers_of(k.stores))
    if any(donor in buffers_of(kernel.loads) for kernel in program.kernels[first + 1 :]):
        return None
    kernels = tuple(_moved(kernel, (donor, temporary), shared) for kernel in program.kernels)
    if shared in unsafe_in_place(kernels[first]):
        return None
    return replace(
        program,
        arguments=tuple(shared if x == donor else x for x in program.arguments),
        kernels=kernels,
        reasons={
            donor.name if x == temporary.name else x: why for x, why in program.reasons.items()
        },
    )


def reuse_donated(program: Program, context: Context) -> Program:
    for donor in [x for x in program.arguments if x.name in context.donated]:
        options = (_sharing(program, donor, temporary) for temporary in program.temporaries)
        program = next(filter(None, options), program)
    return program
