"""The producer: the warpgroup that keeps the pipelines of queries, keys and values filled."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Int32

from fusewright.backends.cute.attention.device.copies import Copy, Lines, StoredCopy, copy_of
from fusewright.backends.cute.attention.device.problem import Attention, Operand
from fusewright.backends.cute.attention.device.scheduler import Scheduler, keys_of_tile
from fusewright.backends.cute.attention.schedule import TILE_NOTE_BYTES
from fusewright.backends.cute.device.barriers import Pipeline, PipelineState
from fusewright.backends.cute.device.control import (
    PRODUCER_BARRIER,
    WARP,
    WARPGROUP,
    Value,
    at_least_one,
    ceil_div,
    imax,
    loop,
    select,
    udivmod,
    uniform,
    when,
)
from fusewright.backends.cute.device.memory import Group, SharedMemory, load_run, store_run
from fusewright.ir.dtypes import I32

_STEPS_AHEAD = 4
"""How far the prefetch to the L2 runs ahead of the loads that threads wait for."""
_FIRST_INNER = 2
"""The first step in which neither the keys nor the values may be a tile's last ones."""


class TileNote(NamedTuple):
    """A tile walks its keys backwards, in `steps` that end with the one of number `last`."""

    batch: Value
    first_row: Value
    last: Value
    steps: Value

    def start(self, step: Value, keys: int) -> Value:
        """The first key of a step. It is a multiple of `keys`, whatever else is in the tile."""
        return (self.last + self.steps - 1 - step) * keys


class Stream:
    """A pipeline whose stages each hold the same lines of one or more operands."""

    def __init__(self, copies: Sequence[Copy], stages: int) -> None:
        self.copies, self.stages = list(copies), stages
        *self.offsets, self.pitch = itertools.accumulate((x.length for x in copies), initial=0)
        self.by_tma = [x for x in copies if isinstance(x, StoredCopy) and x.tensor_map]

    def allocate(self, shared: SharedMemory) -> None:
        self.address = shared.take(self.stages * self.pitch, shared.ALIGNMENT)
        self.pipeline = Pipeline(shared, self.stages, 1)

    def begin(self) -> None:
        """Each role calls this before it uses the pipeline."""
        self.state = PipelineState(self.stages)

    def await_full(self, is_edge: Value = True) -> Value:
        """What threads wrote needs a fence, since the tensor cores read by the async proxy.

        The fence is slow, and TMA loads all that it can of every step but a tile's first and last.
        """
        self._awaited = self.state.peek()
        stage = self.pipeline.await_full(self.state)
        with when(self.by_tma != self.copies or is_edge):
            cute.arch.fence_proxy("async.shared", space="cta")
        return stage

    def await_again(self) -> None:
        """This returns at once, but its loop stops ptxas from moving later waits above it."""
        self.pipeline.full.wait(*self._awaited)

    def await_empty(self) -> Value:
        return self.pipeline.await_empty(self.state)

    def fill(self, stage: Value, lines: Lines, thread: Value) -> None:
        """TMA only takes a stage whose lines are all wanted, since the others may hold NaN."""
        full, (first, end) = self.pipeline.full, lines.wanted
        is_whole = (first <= lines.start) & (lines.start + self.copies[0].count <= end)
        targets = {
            copy: self.address + stage * self.pitch + offset
            for copy, offset in zip(self.copies, self.offsets, strict=True)
        }
        for copy, target in targets.items():
            with when(not copy.tensor_map or is_whole ^ True):
                copy.load(target, lines, thread)
                if isinstance(copy, StoredCopy):
                    full.include_copies(stage)
        if not self.by_tma:
            full.arrive(stage)
            return
        drives_tma = is_whole & (uniform(thread) < WARP)
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            full.expect(stage, select(drives_tma, sum(x.length for x in self.by_tma), 0))
            with when(drives_tma):
                for each in self.by_tma:
                    each.request(targets[each], lines, full[stage])

    def fill_alone(self, lines: Lines) -> None:
        """One warp has TMA fill a whole stage, and arrives for the others."""
        full, stage = self.pipeline.full, self.await_empty()
        with cute.arch.elect_one():
            full.arrive_for(stage, Producer.warps - 1)
            full.expect(stage, self.pitch)
            for copy, offset in zip(self.by_tma, self.offsets, strict=True):
                copy.request(self.address + stage * self.pitch + offset, lines, full[stage])


class Producer:
    warps = WARPGROUP // WARP

    def __init__(self, problem: Attention) -> None:
        self.problem, schedule = problem, problem.schedule

        def stream(operands: Sequence[Operand], count: int, group: Group, stages: int) -> Stream:
            copies = [copy_of(operand, count) for operand in operands]
            for copy in copies:
                if isinstance(copy, StoredCopy) and copy.operand.by_tma:
                    copy.use_tma(problem.batch, group)
            return Stream(copies, stages)

        self.queries = stream(problem.queries, schedule.tile[0], problem.m, schedule.query_stages)
        self.keys = stream(problem.keys, schedule.keys, problem.k, schedule.stages)
        self.values = stream([problem.values], schedule.keys, problem.k, schedule.stages)
        self.streams = self.queries, self.keys, self.values
        self.maps = [x.tensor_map for each in self.streams for x in each.copies if x.tensor_map]

    def allocate(self, shared: SharedMemory) -> None:
        for stream in self.streams:
            stream.allocate(shared)
        self._notes = shared.take_small(self.queries.stages * TILE_NOTE_BYTES)

    def note(self, stage: Value) -> TileNote:
        """That of the tile whose queries are in the stage."""
        words = load_run("shared", self._notes + stage * TILE_NOTE_BYTES, I32, 4)
        return TileNote(*map(uniform, words))

    def run(self, scheduler: Scheduler, thread: Value) -> None:
        for wave in scheduler.waves():
            self._load_tile(*scheduler.tile(wave), thread)
            cute.arch.griddepcontrol_launch_dependents()
        cute.arch.cp_async_commit_group()
        cute.arch.cp_async_wait_group(0)

    def _load_tile(self, batch: Value, first_row: Value, thread: Value) -> None:
        """Values trail the keys by a step, as their MMAs do. A tile with no keys has one step."""
        problem, count = self.problem, self.problem.schedule.keys
        seen, point = keys_of_tile(problem, batch, first_row), problem.batch.point(batch)
        last = udivmod(seen.first, count)[0]
        note = TileNote(batch, first_row, last, at_least_one(ceil_div(seen.end, count) - last))

        def lines_of(step: Value) -> Lines:
            return Lines(point, problem.k, note.start(step, count), seen)

        by_tma = all(stream.by_tma == stream.copies for stream in (self.keys, self.values))
        inner = imax(note.steps - 1 - _FIRST_INNER, 0) if by_tma else 0
        for turn in loop(0, note.steps + 1 - inner):
            if by_tma:
                with when((turn == _FIRST_INNER) & (inner > 0)):
                    self._load_inner_steps(inner, lines_of, thread)
            step = select(turn < _FIRST_INNER, turn, turn + inner)
            lines = lines_of(step)
            ahead = replace(lines, start=lines.start - _STEPS_AHEAD * count)
            for number, copy in enumerate((*self.keys.copies, *self.values.copies)):
                # With few keys in a step, each copy has its own warps for this.
                copy.prefetch(ahead, (thread + number * count) & (WARPGROUP - 1))
            with when(step < note.steps):
                self.keys.fill(self.keys.await_empty(), lines, thread)
            with when(step == 0):
                stage = self.queries.await_empty()
                place = self._notes + stage * TILE_NOTE_BYTES
                store_run("shared", place, I32, list(map(Int32, note)), thread == 0)
                rows = Lines(point, problem.m, first_row, (0, problem.m.size))
                self.queries.fill(stage, rows, thread)
            with when(step > 0):
                self.values.fill(self.values.await_empty(), lines_of(step - 1), thread)

    def _load_inner_steps(
        self, count: Value, lines_of: Callable[[Value], Lines], thread: Value
    ) -> None:
        """Their keys and values are whole, so one warp will do. The others would slow the softmax.

        Those wait for it, or they might take an earlier phase of a stage for the one they need.
        """
        leads = uniform(thread) < WARP
        with when(leads):
            for step in loop(_FIRST_INNER, _FIRST_INNER + count):
                self.keys.fill_alone(lines_of(step))
                self.values.fill_alone(lines_of(step - 1))
        with when(leads ^ True):
            for stream in self.keys, self.values:
                stream.state.skip(count)
        cute.arch.barrier(barrier_id=PRODUCER_BARRIER, number_of_threads=WARPGROUP)
