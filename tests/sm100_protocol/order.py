"""Happens-before among traced events, by the PTX ISA's rules for barriers and for `tcgen05`.

Each access, arrival and wait is a bit, and a set of bits is what a warp knows to be complete. Only
synchronisation passes bits on, so the verdict does not depend on who happens to run first.
"""

from collections import defaultdict
from dataclasses import dataclass, field


class Violation(Exception):
    pass


@dataclass
class Barrier:
    count: int
    began: int
    """The bit of its initialisation, or of the end of its last phase."""
    phases: list = field(default_factory=list)
    arrived: int = 0
    bytes: int = 0
    known: int = 0
    waits: int = 0


@dataclass
class Warp:
    name: tuple
    events: list
    at: int = 0
    known: int = 0
    fenced: int = 0
    """What was known at its last `fence::after_thread_sync`."""
    issued: int = 0
    loading: int = 0
    loaded: int = 0
    copying: int = 0
    cluster_phase: int = 0


class Machine:
    def __init__(self, traces):
        self.warps = [Warp(name, events) for name, events in traces.items()]
        self.barriers, self.accesses = {}, defaultdict(list)
        self.bits, self.by_threads, self.arrivals = 0, 0, defaultdict(int)
        self.meetings, self.cluster = defaultdict(dict), defaultdict(dict)

    def check(self):
        while waiting := [warp for warp in self.warps if warp.at < len(warp.events)]:
            if not sum(map(self.advance, waiting)):
                raise Violation(f"deadlock: {[(w.name, w.events[w.at]) for w in waiting]}")
        for block, arrivals in self.arrivals.items():
            for warp in self.warps:
                arrivals &= ~warp.known if warp.name[0] == block else -1
            if arrivals:
                raise Violation(f"block {block} may end before an arrival on its barriers")

    def advance(self, warp):
        before = warp.at
        while warp.at < len(warp.events):
            kind, *rest = warp.events[warp.at]
            if getattr(self, kind)(warp, *rest) is False:
                break
            warp.at += 1
        return warp.at > before

    def new_bit(self):
        """The next one up says that the async proxy sees it too."""
        self.bits += 2
        return 1 << self.bits

    def access(self, warp, places, known, *, writes, by_proxy=False):
        bit = self.new_bit()
        for block, space, start, stop in places:
            for other, wrote, low, high in self.accesses[block, space]:
                # Those who fill shared memory take different bytes of a range.
                conflicts = wrote != writes or (wrote and space == "tensor")
                needed = other << 1 if by_proxy and other & self.by_threads else other
                if conflicts and max(start, low) < min(stop, high) and not known & needed:
                    raise Violation(f"race in {space} memory: {warp.name}, {warp.events[warp.at]}")
        for block, space, start, stop in places:
            self.accesses[block, space].append((bit, writes, start, stop))
        return bit

    def initialise(self, warp, name, count):
        self.barriers[name] = Barrier(count, self.new_bit())
        warp.known |= self.barriers[name].began

    def signal(self, warp, name, known, arrivals, length=0):
        barrier = self.barriers.get(name)
        if not barrier or not known & barrier.began:
            raise Violation(f"{warp.name} may arrive in the wrong phase of {name}")
        barrier.known |= known
        barrier.arrived += arrivals
        barrier.bytes += length
        if barrier.arrived == barrier.count and not barrier.bytes:
            if barrier.waits & ~barrier.known:
                raise Violation(f"{name} may run a lap ahead of a warp that waits on it")
            barrier.began = self.new_bit()
            barrier.phases.append(barrier.known | barrier.began)
            barrier.arrived = barrier.known = 0

    def arrive(self, warp, name, length=0):
        warp.known |= (bit := self.new_bit())
        self.arrivals[name[0]] |= bit
        self.signal(warp, name, warp.known, 1, length)

    def wait(self, warp, name, parity):
        barrier = self.barriers.get(name)
        if not barrier or len(barrier.phases) % 2 == parity:
            return False
        barrier.waits |= (bit := self.new_bit())
        warp.known |= bit | (barrier.phases[-1] if barrier.phases else 0)
        return True

    def bulk(self, warp, place, name):
        bit = self.access(warp, [place], warp.known, writes=True)
        self.signal(warp, name, warp.known | bit, 0, place[2] - place[3])

    def write(self, warp, place):
        warp.copying |= (bit := self.access(warp, [place], warp.known, writes=True))
        self.by_threads |= bit

    def include_copies(self, warp, name):
        self.signal(warp, name, warp.known | warp.copying, 0)

    def read(self, warp, place):
        warp.known |= self.access(warp, [place], warp.known, writes=False)

    def fence_proxy(self, warp):
        warp.known |= (warp.known & self.by_threads) << 1

    def fence_after(self, warp):
        warp.fenced = warp.known

    def fence_before(self, warp):
        warp.known |= warp.loaded

    def copy(self, warp, reads, writes, pipelined=0):
        known = warp.fenced | pipelined
        warp.issued |= self.access(warp, reads, known, writes=False, by_proxy=True)
        warp.issued |= self.access(warp, writes, known, writes=True)

    def multiply(self, warp, reads, writes):
        self.copy(warp, reads, writes, warp.issued)

    def commit(self, warp, names):
        for name in names:
            self.arrivals[name[0]] |= (bit := self.new_bit())
            self.signal(warp, name, warp.known | warp.issued | bit, 1)

    def load(self, warp, places):
        warp.loading |= self.access(warp, places, warp.fenced, writes=False)

    def await_loads(self, warp):
        warp.loaded = warp.loading

    def free(self, warp, places):
        """Two blocks free their columns together, which is no conflict."""
        self.access(warp, places, warp.fenced, writes=True)
        for block, space, *_ in places:
            self.accesses[block, space].pop()

    def meet(self, warp, block, count):
        """A named barrier, or with no count the whole block's."""
        turn = warp.events[: warp.at].count(warp.events[warp.at])
        present = self.meetings[block, count, turn]
        present.setdefault(warp.name, warp.known)
        if len(present) < (count or sum(other.name[0] == block for other in self.warps)):
            return False
        for known in present.values():
            warp.known |= known
        return True

    def cluster_arrive(self, warp):
        self.cluster[warp.cluster_phase][warp.name] = warp.known

    def cluster_wait(self, warp):
        """It does not wait for warps that have ended, and learns nothing from them."""
        present = self.cluster[warp.cluster_phase]
        if any(w.name not in present and w.at < len(w.events) for w in self.warps):
            return False
        for known in present.values():
            warp.known |= known
        warp.cluster_phase += 1
        return True
