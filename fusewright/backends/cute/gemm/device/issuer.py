"""The warp that starts SM100's MMAs: from full stages of shared memory into empty accumulators."""

from __future__ import annotations

import cutlass.cute as cute
from cutlass import Int32

from fusewright.backends.cute.device.barriers import Barriers, Pipeline, PipelineState
from fusewright.backends.cute.device.control import Value, ceil_div, loop, ptx
from fusewright.backends.cute.gemm.device.block_scales import CHUNK_BYTES, CHUNK_COLUMNS, PER_WORD
from fusewright.backends.cute.gemm.device.descriptors import STEP_BYTES, operand_layout
from fusewright.backends.cute.gemm.device.operands import StagedOperand
from fusewright.backends.cute.gemm.device.scheduler import Scheduler
from fusewright.backends.cute.gemm.device.tcgen05 import LANES, Mma, matrix_descriptor
from fusewright.backends.cute.gemm.device.tensor_memory import TensorMemory
from fusewright.backends.cute.gemm.device.tma import SWIZZLE_LINES, WIDEST_SWIZZLE

_SCALE_LINE = 16


def _matrix(operand: StagedOperand, stage: Value, first: int, k: int) -> tuple[Value, int]:
    layout, step = operand_layout(operand.major, operand.dtype.size, operand.held)
    low, high = matrix_descriptor(operand.part_address(stage, 0), *layout)
    return low + (first * WIDEST_SWIZZLE + k * step >> 4), high


class Issuer:
    """Of two CTAs that share each MMA, the first issues them all and the second only reports."""

    def __init__(self, memory: TensorMemory, pipeline: Pipeline) -> None:
        self.memory, self.cores, self.pipeline = memory, memory.cores, pipeline
        self.left, self.right = left, right = memory.left, memory.right
        self.gemm = gemm = left.gemm
        self.stages, self.accumulators = (
            PipelineState(pipeline.stages),
            PipelineState(memory.pipeline.stages),
        )
        ours, theirs = (s.codes.types if s.codes else (s.dtype.name, None) for s in (left, right))
        self.mma = Mma(
            (LANES * gemm.mma_ctas, right.extent),
            (ours[0], theirs[0]),
            (left.major == "mn", right.major == "mn"),
            ours[1],
        )
        bits = () if gemm.formats is None else (1, 0) if gemm.schedule.swap_ab else (0, 1)
        self.formats = [Int32(gemm.formats) >> bit & 1 for bit in bits]

    def _await_stage(self) -> Value:
        stage = self.pipeline.await_full(self.stages)
        if self.gemm.schedule.threaded or self.gemm.block_scaled:
            # Threads wrote some of it, and `tcgen05` reads shared memory by the async proxy.
            cute.arch.fence_proxy("async.shared", space="cta")
        return stage

    def _commit(self, barriers: Barriers, index: Value) -> None:
        """Commit to a barrier, which implies `fence::before_thread_sync`."""
        self.cores.commit(Int32(barriers[index].toint()))

    def _copy_scales(self, stage: Value) -> None:
        """A copy is pipelined before later MMAs, but not after earlier ones.

        So each stage has its own columns, which are free because the stage has been refilled.
        """
        for operand in (self.left, self.right):
            assert operand.codes is not None
            low, high = matrix_descriptor(
                operand.codes.at(stage), 0, 0, SWIZZLE_LINES * _SCALE_LINE
            )
            for chunk in range(operand.codes.columns // CHUNK_COLUMNS):
                target = self.memory.scales(stage, operand) + chunk * CHUNK_COLUMNS
                self.cores.copy_scales(target, (low + (chunk * CHUNK_BYTES >> 4), high))

    def _scales(self, stage: Value, strip: int, k: int) -> tuple[list[Value], int]:
        """The columns with one MMA's scales for each operand, and its first byte in their cells."""
        left, right = self.left.codes, self.right.codes
        if not (left and right):
            return [], 0
        word, byte = divmod(k * STEP_BYTES // left.block, PER_WORD)
        return [
            self.memory.scales(stage, self.left) + (word * left.chunks + strip) * CHUNK_COLUMNS,
            self.memory.scales(stage, self.right) + word * right.chunks * CHUNK_COLUMNS,
        ], byte

    def _step(self, accumulator: Value, *, first: bool) -> None:
        """MMAs into one accumulator are pipelined. The very first overwrites it."""
        gemm, stage = self.gemm, self._await_stage()
        # Orders what follows after both waits: for this stage, and for the accumulator.
        self.cores.fence_after_sync()
        if gemm.block_scaled:
            self._copy_scales(stage)
        k_size = (first and gemm.remainder) or gemm.tile_k
        for k in range(ceil_div(k_size * self.left.dtype.size, STEP_BYTES)):
            for strip in range(self.memory.strips):
                scales, byte = self._scales(stage, strip, k)
                self.cores.multiply(
                    self.mma,
                    self.mma.descriptor(byte, self.formats),
                    self.memory.sums(accumulator, strip),
                    [_matrix(self.left, stage, strip * LANES, k), _matrix(self.right, stage, 0, k)],
                    scales,
                    adds=k > 0 or not first,
                )
        self._commit(self.pipeline.empty, stage)

    def _fill(self, steps: Value | None) -> None:
        """Fill one accumulator from `steps` stages, or with None from a single one."""
        accumulator = self.memory.pipeline.await_empty(self.accumulators)
        self._step(accumulator, first=True)
        for _ in () if steps is None else loop(1, steps):
            self._step(accumulator, first=False)
        self._commit(self.memory.pipeline.full, accumulator)

    def issue(self, scheduler: Scheduler) -> None:
        for tile in scheduler.tiles():
            if self.gemm.promotes:
                for _ in loop(0, tile.steps):
                    self._fill(None)
            else:
                self._fill(tile.steps)
        # The warp stays until its last commit has arrived, and the epilogue has answered it.
        self.memory.pipeline.drain(self.accumulators)

    def report(self, scheduler: Scheduler) -> None:
        """Tell the first CTA of each stage that has landed in this one."""
        for tile in scheduler.tiles():
            for _ in loop(0, tile.steps):
                stage = self._await_stage()
                ptx("fence.release.sync_restrict::shared::cta.cluster;", ())
                self.pipeline.full.arrive(stage)
