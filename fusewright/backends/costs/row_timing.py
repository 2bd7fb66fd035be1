"""How long a launch of a row kernel takes, from its schedule and the rates of an H100.

It takes as long as the slowest of five things: the sectors that it moves, the instructions that it
issues, the cache lines that they touch, the CTAs that it starts, and its threads' waits for memory
and for each other. Extents are numbers or NumPy arrays, so that one call prices many sizes.
"""

from __future__ import annotations

import math
from collections.abc import Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fusewright.backends.costs.gemm import DRAM_BYTES_PER_CYCLE, smooth_max
from fusewright.backends.costs.row_work import RowWork
from fusewright.backends.costs.sectors import LINE, Coalescing
from fusewright.backends.hardware import VECTOR_BYTES, WARP, ceil_div
from fusewright.backends.row_schedule import OWN_LOOP_UNROLL, RowSchedule
from fusewright.ir.kernels import Load, MemoryOp, Reduce, reachable
from fusewright.ir.regions import Extents

_REGISTER_FILE, _SM_THREADS, _SM_CTAS = 65536, 2048, 32


@dataclass(frozen=True)
class Rates:
    """They were fitted to the times of many schedules: see docs/performance.md."""

    # Cycles
    launch: float = 436
    first: float = 1320
    """Until the first loads return, and after the last."""
    latency: float = 1600
    prefetched: float = 300
    """In a norm's backward pass, whose rows are in the L2 by the time that it loads them."""
    gather: float = 196
    """The further latency of a load whose position is loaded."""
    shuffle: float = 13.2
    barrier: float = 20.9
    cluster: float = 96.9
    dispatch: float = 1.53
    """To start one CTA anywhere on the GPU."""
    line: float = 0.874
    """For the L1 to look up one cache line."""
    lone: float = 2.57
    """For each instruction of one thread, if nothing else is in its way."""

    # Instructions
    lanes: float = 127
    """That an SM runs in a cycle."""
    setup: float = 18.1
    row: float = 2.09
    """To find where an access starts in a row."""
    vector: float = 1.13
    scalar: float = 7.4
    position: float = 5.53
    """What a gather or a scatter adds to an access."""
    bounds: float = 21.9
    divide: float = 60.6
    """To find a chunk's coordinate along each further axis."""
    combine: float = 1.57
    """For each step of a reduction across lanes."""
    registers: float = 6.88
    """Of a thread, besides those that hold its loads."""

    # Memory
    one_sm: float = 2.96
    """The most that one SM can move, over its share of DRAM."""
    reading: float = 0.892
    load_waste: float = 0.204
    store_waste: float = 0.842
    """How much it counts that sectors are only partly used."""
    single: float = 0.0497
    reread: float = 0.892
    tail: float = 0.998
    """How much of the idle part of the last wave counts."""
    sharpness: float = 3.11

    # Markups on the time of DRAM, each for a departure from the best shape of a CTA
    best_in_hand: float = 25.8
    """The bytes that a thread is best to load at a time."""
    in_hand: float = 0.036
    crowd: float = 0.0992
    clustered: float = 0.02
    staged: float = 0.164
    few_staged: float = 0.725
    transposed: float = 0.0167
    persistent: float = 0.0292
    peeled: float = 0.0127
    short_runs: float = 0.0899
    idle: float = 0.0419


RATES = Rates()


class _Access(NamedTuple):
    """One load or store under one schedule."""

    op: MemoryOp
    vector: int
    """The elements that one instruction moves."""
    issued: float
    """A thread's instructions for each batch."""
    coalescing: Coalescing
    run: float
    """The neighbouring bytes that a CTA moves at a time."""


class Launch:
    def __init__(
        self,
        work: RowWork,
        schedule: RowSchedule,
        vectors: Set[MemoryOp],
        loose: Set[MemoryOp],
        at: Extents,
    ) -> None:
        """Each access in `vectors` has one address for several elements.

        It moves them at once, unless it is `loose`.
        """
        self.loose = loose
        self.work, self.schedule, self.at, self.rates = work, schedule, at, RATES
        self.columns = schedule.chunk * schedule.unroll
        self.threads = schedule.threads_per_row * schedule.rows_per_cta
        self.stages = schedule.hold == "shared" and bool(work.totals)
        self.turns = schedule.hold == "shared" and not work.totals
        self.accesses = [self._access(op, op in vectors) for op in work.kernel.accesses]
        self.wide = [access for access in self.accesses if access.op in work.wide]
        self.loads = [access for access in self.wide if isinstance(access.op, Load)]
        self.spread = not (schedule.transposed and vectors)
        """Whether each of a thread's rows has an address of its own."""
        self.reads = 1 if schedule.hold == "registers" else max(1, work.passes)

        width = np.maximum(at.n - (schedule.chunk - 1) * schedule.peel, 1)
        batches = np.ceil(width / (self.columns * schedule.threads_per_row * schedule.ctas_per_row))
        self.steps: Any = batches if work.totals else 1
        parts = schedule.ctas_per_row if work.totals else batches
        self.tiles = parts * np.ceil(at.m / (schedule.rows_per_cta * schedule.row_chunk))
        self.ctas = np.minimum(self.tiles, parts * (schedule.most_ctas or math.inf))
        self.turns_of_sm = np.ceil(self.tiles / work.target.sm_count)
        self.resident = self._resident()
        self.instructions = self._instructions()

    def _access(self, op: MemoryOp, is_vector: bool) -> _Access:
        work, schedule, vector = self.work, self.schedule, 1
        turned = self.turns and op in work.across
        across = turned or (schedule.transposed and (schedule.chunk == 1 or op in work.across))
        if is_vector:
            neighbours = schedule.row_chunk if across else schedule.chunk
            vector = min(VECTOR_BYTES // op.dtype.size, VECTOR_BYTES if turned else neighbours)
        issued = self.columns * (schedule.row_chunk if op in work.by_row else 1) / vector
        if vector == 1:
            issued /= min(schedule.chunk, work.kernel.columns_sharing(op))
        run = schedule.threads_per_row * self.columns
        if across:
            run = schedule.rows_per_cta * (1 if turned else vector)
        if turned:
            lanes = max(1, schedule.rows_per_cta // vector)
            schedule = RowSchedule(WARP, lanes, transposed=True, row_chunk=vector)
        coalescing = work.sectors[op].of(schedule, vector, across)
        if op in self.loose:
            waste = 1 if isinstance(op, Load) else vector
            vector, issued, coalescing = 1, issued * vector, coalescing._replace(waste=waste)
        return _Access(op, vector, issued, coalescing, run * op.dtype.size)

    def _resident(self) -> Any:
        """The CTAs that fit one SM."""
        schedule, work = self.schedule, self.work
        words = sum(x.issued * max(1, x.vector * x.op.dtype.size / 4) for x in self.loads)
        if schedule.hold == "registers" and work.passes > 1:
            words = max(words, self.columns * schedule.row_chunk)
        words += self.columns * work.partials
        threads = np.minimum(_SM_THREADS, _REGISTER_FILE / (self.rates.registers + words))
        most = min(_SM_CTAS, (schedule.most_ctas or math.inf) / work.target.sm_count)
        if self.stages:
            held = self.steps * self.threads * 4 * words
            most = np.minimum(most, work.target.shared_memory / np.maximum(held, 1))
        return np.maximum(1, np.floor(np.minimum(most, threads / self.threads)))

    def _terms(self, loop: Reduce) -> Any:
        """A thread's terms in each tile. A whole CTA takes a loop that all rows share, once."""
        kernel, length = self.work.kernel, self.work.count(loop.over)
        if kernel.rows and not kernel.varies[loop]:
            return ceil_div(min(length, 1024), self.threads) / np.ceil(self._waves())
        return ceil_div(length, self.schedule.threads_per_row)

    def _waves(self) -> Any:
        return self.tiles / (self.work.target.sm_count * self.resident)

    def _instructions(self) -> Any:
        """Of one thread in one tile. Threads past a row's end cost as much as the others."""
        work, schedule, rates = self.work, self.schedule, self.rates
        batch = self.columns * (work.own * schedule.row_chunk + work.common)
        for op, vector, issued, *_ in self.wide:
            each = rates.vector if vector > 1 or op in self.loose else rates.scalar
            each = each + rates.position * bool(op.indirect)
            times = self.reads + self.stages + (self.turns and op in work.across) * (1 + vector)
            batch = batch + issued * each * (times if isinstance(op, Load) else 1)
        indexing = rates.bounds * (schedule.hold != "registers") * self.reads
        if schedule.chunk < work.count(work.kernel.cols[1:]):
            indexing = indexing + rates.divide * (len(work.kernel.cols) - 1)
        across_lanes = work.reductions * math.log2(min(schedule.threads_per_row, WARP))
        total = self.steps * (batch + indexing * schedule.unroll)
        total = total + rates.setup * (1 + schedule.peel * max(1, work.passes))
        starts = rates.row * len(self.accesses) * (schedule.row_chunk if self.spread else 1)
        total = total + starts + schedule.row_chunk * (work.once + rates.combine * across_lanes)
        for loop in work.loops:
            total = total + self._terms(loop) * (len(reachable([loop])) + 2 * rates.scalar)
        return total

    def _markup(self) -> Any:
        schedule, rates = self.schedule, self.rates
        streams = [x for x in self.wide if x.op in self.work.by_row] or self.wide
        loaded = (x for x in streams if isinstance(x.op, Load))
        in_hand = max(1, sum(x.issued * x.vector * x.op.dtype.size for x in loaded))
        markup = 1 + rates.in_hand * abs(np.log2(in_hand / rates.best_in_hand))
        markup = markup + rates.crowd * max(0, math.log2(self.threads / 256))
        markup = markup + rates.clustered * math.log2(schedule.ctas_per_row)
        markup = markup + self.stages * (rates.staged + rates.few_staged / self.resident)
        markup = markup + rates.peeled * schedule.peel + rates.transposed * self.turns
        markup = markup + rates.persistent * bool(schedule.most_ctas) * (1 + 1 / self.resident)
        # DRAM is at its best on long runs of bytes. A short row is followed by the next.
        runs = (np.minimum(4 * LINE, self.at.n * x.op.dtype.size) / x.run for x in streams)
        if schedule.transposed or self.turns:
            runs = (4 * LINE / x.run for x in streams)
        shortness = sum(np.log2(np.maximum(1, run)) for run in runs) / max(1, len(streams))
        slots = self.tiles * self.threads * self.columns * schedule.row_chunk * self.steps
        idle = 1 - self.at.m * self.at.n / slots
        return markup + rates.short_runs * shortness + rates.idle * np.maximum(idle, 0)

    def _moving(self) -> Any:
        work, rates, traffic = self.work, self.rates, 0.0
        for op, vector, _, coalescing, _ in self.accesses:
            waste = coalescing.waste - 1
            if not isinstance(op, Load):
                markup = 1 + waste * rates.store_waste
            else:
                rereads = self.reads - 1 if self.schedule.hold == "global" else 0
                markup = (rates.reading + waste * rates.load_waste) * (1 + rereads * rates.reread)
            moved = work.bytes_of(op, self.at) * (1 + rates.single * (vector == 1))
            if op.access.among(work.kernel.partial_axes):
                # Each CTA's partials are written, and then read with little parallelism.
                markup, moved = 3, moved / work.count(work.kernel.partial_axes) * self.ctas
            traffic = traffic + markup * moved
        evenness = self.tiles / self.turns_of_sm
        pulling = np.minimum(work.target.sm_count, rates.one_sm * evenness)
        return traffic * self._markup() / (DRAM_BYTES_PER_CYCLE * pulling)

    def _looking_up(self) -> Any:
        lines = self.steps * sum(x.issued * x.coalescing.lines for x in self.wide)
        for loop in self.work.loops:
            inside = (x for x in self.accesses if self.work.kernel.varies_along(x.op, loop.over))
            lines = lines + self._terms(loop) * sum(x.coalescing.lines for x in inside)
        return self.rates.line * lines * self.threads / WARP * self.turns_of_sm

    def _combining(self) -> Any:
        """The cycles in which a row's threads combine their partials."""
        work, schedule, rates = self.work, self.schedule, self.rates
        cycles = work.reductions * rates.shuffle * math.log2(schedule.threads_per_row)
        if self.turns or schedule.threads_per_row > (1 if schedule.transposed else WARP):
            cycles = cycles + rates.barrier * max(work.reductions, self.turns)
        return cycles + rates.cluster * work.totals * (schedule.ctas_per_row > 1)

    def _waiting(self) -> Any:
        """Each wave of tiles makes its trips to memory one after another."""
        work, rates = self.work, self.rates
        trips = self.steps * self.reads if self.schedule.hold == "global" else 1
        trips = trips + sum(map(self._terms, work.loops)) / OWN_LOOP_UNROLL
        latency = rates.prefetched if work.totals and work.partials else rates.latency
        latency = latency + rates.gather * any(x.op.indirect for x in self.loads)
        life = latency * trips + self._combining() + rates.lone * self.instructions
        waves = np.maximum(1, self._waves())
        return life * (waves + rates.tail * (np.ceil(waves) - waves))

    def cycles(self) -> Any:
        rates = self.rates
        issuing = self.turns_of_sm * self.threads * self.instructions / rates.lanes
        limits = self._moving(), issuing, self._looking_up(), rates.dispatch * self.ctas
        # Nothing moves until the first loads return, and the last CTA's partials come after all.
        busy = smooth_max(*limits, sharpness=rates.sharpness) + rates.first + self._combining()
        return rates.launch + smooth_max(busy, self._waiting(), sharpness=rates.sharpness)
