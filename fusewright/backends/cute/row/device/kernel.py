"""The row skeleton: threads take rows in chunks, and make one pass over them for each reduction.

Between passes a row stays in registers or in shared memory, or else is streamed again. Its
threads are part of a warp, several warps, or the CTAs of a cluster.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from fusewright.backends.cute.device.control import (
    Value,
    at_least_one,
    ceil_div,
    imin,
    loop,
    udivmod,
    when,
)
from fusewright.backends.cute.device.memory import SharedMemory
from fusewright.backends.cute.row.device.staging import staging
from fusewright.backends.cute.row.device.steps import Body, run_in_lockstep
from fusewright.backends.cute.row.device.thread_group import ThreadGroup
from fusewright.backends.cute.row.device.tile import Tile
from fusewright.backends.cute.row.device.work import Work

_PERSISTENT_THREADS_PER_SM = 1024


@dataclass(frozen=True)
class EachRow:
    """The step of a launch's body that runs `body` on this CTA's rows."""

    body: Body

    def run(self, rows: Sequence[EachRow], launch: Tile) -> None:
        work, group = launch.work, launch.group
        loads = staging(work, group, group.shared)
        stride = udivmod(cute.arch.grid_dim()[0], Int32(work.parts))[0]

        def run_tile(number: Value) -> None:
            tile = Tile(work, group, number)
            loads.request(tile)
            if work.prefetched:
                with when((ahead := number + stride) < work.row_tiles):
                    chunks = Tile(work, group, ahead).kept
                    for stream in work.prefetched:
                        stream.prefetch(chunks)
            run_in_lockstep(self.body, tile)

        if work.persistent:
            for number in loop(group.cta, Int64(work.row_tiles), stride):
                used = group.shared.used
                run_tile(number)
                if group.shared.used > used or work.transposes:
                    cute.arch.sync_threads()
        else:
            with when(group.cta < work.row_tiles):
                run_tile(group.cta)


@cute.kernel(preprocess=False)
def fused_rows(describe: cutlass.Constexpr, arguments: Sequence[Value]) -> None:
    work = describe(*arguments)
    group = ThreadGroup(work, SharedMemory(work.shared_bytes))
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    run_in_lockstep(work.body, Tile(work, group))


def launch(
    describe: Callable[..., Work], arguments: Sequence[Value], sm_count: Value, stream: Any
) -> None:
    work = describe(*arguments)
    ctas, cluster = work.row_tiles, work.schedule.ctas_per_row
    if work.schedule.most_ctas:
        ctas = work.partials
    elif work.persistent:
        ctas = imin(
            Int64(ctas),
            ceil_div(sm_count * _PERSISTENT_THREADS_PER_SM, work.threads * work.parts),
        )
    fused_rows(describe, arguments).launch(
        grid=(Int32(at_least_one(ctas) * work.parts), 1, 1),
        block=(work.threads, 1, 1),
        cluster=(cluster, 1, 1) if cluster > 1 else None,
        smem=work.shared_bytes,
        use_pdl=True,
        stream=stream,
    )
