"""Runs the skeleton's own Python on plain numbers, as lane 0 of each warp, and lists its events."""

import contextlib
import itertools
import math
from types import SimpleNamespace
from unittest import mock

from fusewright.backends.cute.device import barriers, memory, ops
from fusewright.backends.cute.gemm.device import (
    block_scales,
    copies,
    issuer,
    kernel,
    mainloop,
    operands,
    producer,
    scheduler,
    sm100,
    swap_ab,
    tensor_memory,
    tma_copies,
)

MODULES = (
    *(barriers, kernel, issuer, producer, mainloop, memory, scheduler, sm100, swap_ab),
    *(operands, tensor_memory, tma_copies),
)
PEER = 1 << 24
UNORDERED = """
    sync_warp mbarrier_init_fence griddepcontrol_wait griddepcontrol_launch_dependents
    setmaxregister_increase setmaxregister_decrease cp_async_commit_group cp_async_wait_group
"""
"""Instructions that the check takes no account of."""


class Pointer(int):
    def __add__(self, count):
        return Pointer(int(self) + 8 * count)

    def toint(self):
        return int(self)


def nothing(*args, **options):
    return None


class Warp:
    """Stands in for `control`, `cute.arch` and `TensorCores`."""

    def __init__(self, block, blocks, number):
        self.block, self.blocks, self.number = block, blocks, number
        self.events, self.active = [], True

    def note(self, *event):
        if self.active:
            self.events.append(event)

    def noting(self, *event):
        return lambda *args, **options: self.note(*event)

    @contextlib.contextmanager
    def when(self, condition):
        before, self.active = self.active, self.active and bool(condition)
        yield
        self.active = before

    def loop(self, start, stop, step=1):
        """Where nothing is recorded, one turn will do."""
        return range(start, stop, step) if self.active else [start]

    def variable(self, value):
        cell = [value]
        return SimpleNamespace(
            get=lambda: cell[0], set=lambda new: self.active and cell.__setitem__(0, new)
        )

    def ptx(self, code, results, *operands, only_if=True):
        if code.startswith("mapa"):
            return operands[0] + PEER
        if "try_wait" in code:
            self.note("wait", (self.block, operands[0]), operands[1])
        elif code.startswith("mbarrier.arrive"):
            self.note("arrive", (0, operands[0] - PEER))
        elif code.startswith("cp.async.mbarrier"):
            self.note("include_copies", (self.block, operands[0]))
        else:
            assert code.startswith("fence."), code
        return None

    def arch(self):
        def on(kind):
            return lambda barrier, *rest: self.note(kind, (self.block, int(barrier)), *rest)

        return SimpleNamespace(
            lane_idx=lambda: 0,
            warp_idx=lambda: self.number,
            thread_idx=lambda: [32 * self.number],
            block_idx=lambda: [self.block],
            grid_dim=lambda: [self.blocks],
            get_dyn_smem=lambda *args, **options: Pointer(0),
            make_warp_uniform=lambda value: value,
            elect_one=contextlib.nullcontext,
            mbarrier_init=on("initialise"),
            mbarrier_wait=on("wait"),
            mbarrier_arrive=lambda barrier, peer=None: on("arrive")(barrier),
            mbarrier_arrive_and_expect_tx=on("arrive"),
            barrier=self.noting("meet", self.block, None),
            cluster_arrive=self.noting("cluster_arrive"),
            cluster_arrive_relaxed=self.noting("cluster_arrive"),
            cluster_wait=self.noting("cluster_wait"),
            fence_proxy=self.noting("fence_proxy"),
            **dict.fromkeys(UNORDERED.split(), nothing),
        )

    def shared(self, start, length, block=None):
        return self.block if block is None else block, "shared", start, start + length

    def cores(self, blocks):
        sharers = range(blocks) if blocks > 1 else [self.block]

        def columns(address, count, among=sharers):
            return [
                (block, "tensor", address & 0xFFFF, (address & 0xFFFF) + count) for block in among
            ]

        def multiply(mma, descriptor, sums, matrices, scales, adds):
            reads = [place for address in scales for place in columns(address, 4)]
            for side, (low, _) in zip(self.kernel.operands, matrices, strict=True):
                start = ((low & 0x3FFF) << 4) - side.address
                start = side.address + start // side.pitch * side.pitch
                reads += [self.shared(start, side.length, block) for block in sharers]
            self.note("multiply", reads, columns(sums, mma.shape[1]))

        def copy_scales(address, matrix):
            reads = [self.shared((matrix[0] & 0x3FFF) << 4, 512, block) for block in sharers]
            self.note("copy", reads, columns(address, 4))

        def load(address, count):
            self.note("load", columns(address, count, [self.block]))
            return [SimpleNamespace(bitcast=nothing)] * (count // 2)

        return SimpleNamespace(
            allocate=nothing,
            free=lambda address, count: self.note("free", columns(address, count)),
            fence_before_sync=self.noting("fence_before"),
            fence_after_sync=self.noting("fence_after"),
            await_loads=self.noting("await_loads"),
            commit=lambda barrier: self.note("commit", [(block, barrier) for block in sharers]),
            multiply=multiply,
            copy_scales=copy_scales,
            load=load,
        )

    def patches(self):
        """Data is only followed as far as the ranges of memory that hold it."""
        cute = SimpleNamespace(arch=self.arch(), make_ptr=lambda _, at, *a, **k: Pointer(at))
        names = {"when": self.when, "loop": self.loop, "Variable": self.variable, "ptx": self.ptx}
        names |= {
            "cute": cute,
            "Int32": int,
            "Boolean": bool,
            "Float32": float,
            "load_run": lambda *args: [0],
        }
        yield from (
            (m, name, new) for m in MODULES for name, new in names.items() if hasattr(m, name)
        )

        def bulk(copy, address, k, barrier):
            with self.when(copy.length):
                self.note("bulk", self.shared(address, copy.length), (self.block, int(barrier)))

        def write(start, length):
            self.note("write", self.shared(start, length))

        def scales(loop, stage):
            for side in self.kernel.operands:
                start = side.scales_address + stage * side.scales_length
                self.note("read", self.shared(start, side.scales_length))
            return lambda scale: 1

        def spill(exchange, *args):
            write(exchange.producer.address, exchange.stages * exchange.producer.pitch)

        yield tma_copies.TmaCopy, "load", bulk
        yield tma_copies.TmaCopy, "prefetch", nothing
        yield copies.ThreadCopy, "load", lambda copy, at, k, short: write(at, copy.extent * 128)
        yield copies.ScaleCopy, "load", lambda copy, at, k: write(at, copy.count * 4)
        yield block_scales.BlockScales, "load", lambda s, at, k, short: write(s.at(at), s.length)
        yield copies.ScaleCopy, "begin_tile", nothing
        yield copies.ScaleCopy, "seek", nothing
        yield block_scales.BlockScales, "begin_tile", nothing
        yield mainloop.Mainloop, "scale_reader", scales
        yield swap_ab.Exchange, "_write", spill
        yield kernel.GemmKernel, "warm_up", nothing
        yield ops, "packed", lambda *args: (0, 0)

    def run(self, problem):
        with contextlib.ExitStack() as stack:
            for patch in self.patches():
                stack.enter_context(mock.patch.object(*patch))
            self.kernel = skeleton = sm100.Kernel(problem, self.cores)
            epilogue = skeleton.epilogue
            epilogue.start = epilogue.begin_tile = epilogue.finish = nothing
            if problem.schedule.swap_ab:
                epilogue.run = lambda read, end_strip: list(map(end_strip, range(epilogue.strips)))
            else:
                parts = list(itertools.product(epilogue.subtiles, range(problem.parts)))
                epilogue.run = lambda read: [read(*part) for part in parts]
            epilogue.number, epilogue.synchronise = 0, self.noting("meet", self.block, 8)
            skeleton.run()
        return self.events


def trace(problem):
    """For each CTA and warp of one cluster that takes all the tiles, its events in order."""
    blocks = math.prod(problem.schedule.cluster) * problem.schedule.split_k
    warps = sm100.Kernel(problem).threads // 32
    return {
        (block, number): Warp(block, blocks, number).run(problem)
        for block in range(blocks)
        for number in range(warps)
    }
