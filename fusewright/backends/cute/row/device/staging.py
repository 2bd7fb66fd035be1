"""Loads that are issued as soon as a tile is known, into registers or into shared memory."""

from __future__ import annotations

import functools
import itertools

import cutlass.cute as cute
from cutlass import Int32, Int64

from fusewright.backends.cute.device.control import Value, both, imin, select, udivmod, when
from fusewright.backends.cute.device.memory import SharedMemory, copy_async, load_words, store_words
from fusewright.backends.cute.row.device.columns import Chunk, Column
from fusewright.backends.cute.row.device.streams import Stream
from fusewright.backends.cute.row.device.thread_group import ThreadGroup
from fusewright.backends.cute.row.device.tile import Tile
from fusewright.backends.cute.row.device.work import Work
from fusewright.backends.row_schedule import transposing_pitch


class _InRegisters:
    def __init__(self, work: Work, group: ThreadGroup, shared: SharedMemory) -> None:
        self.work = work

    def request(self, tile: Tile) -> None:
        for stream in self.work.held:
            for chunk in tile.kept:
                stream.fetch(chunk)


class _InShared:
    """Each vector of a chunk has a plane of its own, so that a warp's are adjacent."""

    def __init__(self, work: Work, group: ThreadGroup, shared: SharedMemory) -> None:
        self.work, rows = work, work.schedule.rows_per_cta

        def place(first: Value, access: int, at: Column, number: int) -> Value:
            return first + ((number * work.share + at.chunk.turn) * rows + group.thread) * access

        for stream in work.held:
            planes = stream.accesses(Chunk([{}], work.reach))
            first = shared.take(planes * work.share * rows * stream.access)
            stream.staged = functools.partial(place, first, stream.access)

    def request(self, tile: Tile) -> None:
        for batch in tile.streamed():
            for chunk, stream in itertools.product(batch, self.work.held):
                assert stream.staged is not None
                at = Column(chunk)
                # Where it is masked, it reads the first elements.
                first = select(stream.inside(at), stream.address(at), stream.memory.address)
                for number in range(stream.accesses(chunk)):
                    copy_async(
                        stream.staged(at, number), first + number * stream.access, stream.access
                    )
        for chunk, stream in itertools.product(tile.peeled, self.work.held):
            stream.fetch(chunk)
        # A thread reads back only what it asked for itself, so it waits for nobody else.
        cute.arch.cp_async_commit_group()
        cute.arch.cp_async_wait_group(0)


class _Transposed:
    """Neighbouring threads load neighbouring rows, and then read neighbouring columns back."""

    def __init__(self, work: Work, group: ThreadGroup, shared: SharedMemory) -> None:
        self.work, self.group, schedule = work, group, work.schedule
        self.width = work.at_once * schedule.chunk
        self.tiles = {}

        def place(first: Value, pitch: int, size: int, at: Column, number: int) -> Value:
            column = (at.chunk.turn + group.member) * schedule.chunk + at.offset
            return first + column * pitch + group.row * size

        for stream in work.held:
            size = stream.memory.dtype.size
            pitch = transposing_pitch(schedule, size)
            first = shared.take(self.width * pitch)
            self.tiles[stream] = first, pitch
            stream.staged = functools.partial(place, first, pitch, size)

    def _load(
        self, tile: Tile, stream: Stream, first: Value, pitch: int
    ) -> list[tuple[Value, ...]]:
        """The arguments of the stores into shared memory."""
        work, group, dtype = self.work, self.group, stream.memory.dtype
        count, rows = max(1, stream.access // dtype.size), work.schedule.rows_per_cta
        lanes, stores = rows // count, []
        column, lane = udivmod(group.thread, lanes)
        row = imin(Int64(tile.number) * rows + lane * count, work.rows.size - count)
        point, start = work.rows.point(row), Int64(group.part) * self.width + column
        left = Int32(imin(work.cols.size - start, self.width))
        for skip in range(0, self.width, work.threads // lanes):
            at = Column(Chunk([{**point, **work.cols.point(start + skip)}]))
            exists = both(skip < left, stream.inside(at))
            words = load_words("global", stream.address(at), dtype, count, exists)
            target = first + (column + skip) * pitch + lane * count * dtype.size
            each = count // len(words)
            for number, word in enumerate(words):
                stores.append((target + number * each * dtype.size, dtype, each, [word]))
        return stores

    def request(self, tile: Tile) -> None:
        with when(self.work.chunks > 0):
            loaded = [self._load(tile, stream, *place) for stream, place in self.tiles.items()]
            for arguments in itertools.chain(*loaded):
                store_words("shared", *arguments)
        cute.arch.sync_threads()


def staging(
    work: Work, group: ThreadGroup, shared: SharedMemory
) -> _InRegisters | _InShared | _Transposed:
    if work.schedule.hold != "shared":
        return _InRegisters(work, group, shared)
    return (_Transposed if work.transposes else _InShared)(work, group, shared)
