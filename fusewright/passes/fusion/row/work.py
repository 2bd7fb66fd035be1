"""All the work that no GEMM took: read it into statements, and gather those into waves."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from fusewright.ir.graph import Node, postorder
from fusewright.ir.kernels import Buffer, Kernel, Load, Store, Value, buffers_of
from fusewright.passes.fusion.axes import AxisPool
from fusewright.passes.fusion.memory import Memory, Readers, Refusal
from fusewright.passes.fusion.reader import Reader, store_refused
from fusewright.passes.fusion.row.across_rows import AcrossRows
from fusewright.passes.fusion.row.rule import RowRule, is_fill
from fusewright.passes.fusion.statements import Output, Statement

_MOST_READINGS = 3


class RowWork:
    """A worklist of outputs. A temporary joins it when a statement first loads that temporary."""

    def __init__(
        self,
        memory: Memory,
        pool: AxisPool,
        rule: RowRule,
        stages: Mapping[Node, int],
        across: Mapping[Node, AcrossRows],
    ) -> None:
        """Each reduction in `across` is to be a column reduction."""
        self.memory, self.pool, self.rule, self.stages = memory, pool, rule, stages
        self.across: dict[Buffer | Node, AcrossRows] = {}
        for total, each in across.items():
            memory.store(total, "a reduction over all rows is complete only at the end")
            self.across[memory.buffer(total, may_be_result=False)] = each
        self.given_up: set[Node] = set()
        """Those that no kernel can hold. If there is any, the statements are incomplete."""
        self._seen: set[Value] = set()
        self._written: set[Buffer] = set()
        self._tried: dict[Output, set[Node]] = {}

    def statements(self, outputs: Sequence[Output], stores: Sequence[Store]) -> list[Statement]:
        """The statements for `outputs`, and for each temporary that they or `stores` load."""
        self._written.update(buffers_of(stores))
        pending, done = [*outputs, *self._missing(stores)], []
        while pending:
            # Code that was read before a value was stored still computes it, so it is read again.
            for reading in range(_MOST_READINGS):
                known = self.memory.revision
                accepted, refused = self._read(pending, last=reading == _MOST_READINGS - 1)
                if self.memory.revision == known:
                    break
            for output, refusal in refused.items():
                if output.place in self.across:
                    self.given_up.add(output.value)
                else:
                    self._close(output, refusal)
            done += accepted
            pending = [output for output in refused if output.place not in self.across]
            pending += self._missing(statement.store for statement in accepted)
        return done

    def _missing(self, stores: Iterable[Value]) -> Iterator[Output]:
        for value in postorder(stores, lambda v: () if v in self._seen else v.operands):
            self._seen.add(value)
            buffer = value.buffer if isinstance(value, Load) else None
            if buffer in self.memory.contents and buffer not in self._written:
                self._written.add(buffer)
                yield Output(self.memory.contents[buffer], buffer)

    def _reader(self, stage: int, like: Hashable) -> Reader:
        def loads(node: Node) -> bool:
            readers = self.memory.readers(node)
            if readers is None or readers is Readers.ALL:
                return readers is Readers.ALL
            alongside = readers is Readers.LATER_STAGES or node.shape == like
            return not (alongside and self.stages[node] == stage)

        reader = Reader(self.memory, self.pool, loads)
        reader.loops = self.rule.nests.loops
        return reader

    def _read(
        self, outputs: Sequence[Output], last: bool
    ) -> tuple[list[Statement], dict[Output, Refusal]]:
        """The statements that the row skeleton takes, and the outputs that it refuses."""
        readers: dict[tuple[int, Hashable], Reader] = {}
        statements: list[Statement] = []
        refused: dict[Output, Refusal] = {}
        for output in outputs:
            nested = self.memory.readers(output.value) is Readers.UNLIKE_WORK
            key = self.stages[output.value], output.value.shape if nested else None
            if key not in readers:
                readers[key] = self._reader(*key)
            try:
                if across := self.across.get(output.place):
                    statements.append(across.statement(output, readers[key]))
                else:
                    statements += list(readers[key].statements(output))
            except Refusal as refusal:
                refused[output] = refusal
        store_refused(readers.values(), self.memory, likeliest=not last)
        for nest, members in self.rule.nests.of(statements).items():
            try:
                self.rule.alone(nest)
            except Refusal as refusal:
                refused |= {s.output: refusal for s in members if s.output}

        return [statement for statement in statements if statement.output not in refused], refused

    def _close(self, output: Output, refusal: Refusal) -> None:
        """Store what the refusal names. If that was tried, store all of the output's operands.

        The output is then a single op between buffers, which is never refused.
        """
        tried = self._tried.setdefault(output, set())
        nodes = refusal.nodes if not tried.issuperset(refusal.nodes) else output.value.operands
        assert not tried.issuperset(nodes), f"a lone {output.value.op} was refused"
        tried.update(nodes)
        self.memory.close(nodes, refusal.reason)


def waves(statements: Sequence[Statement], kernels: Sequence[Kernel]) -> list[list[Statement]]:
    """Sets of statements that need only earlier sets and `kernels`, each as early as it can be."""
    writers: dict[Buffer, list[Value | Kernel]] = {}
    for statement in statements:
        writers.setdefault(statement.store.buffer, []).append(statement.store)
    for kernel in kernels:
        for buffer in buffers_of(kernel.stores):
            writers.setdefault(buffer, []).append(kernel)

    def needs(item: Value | Kernel | Buffer) -> Sequence[Value | Kernel | Buffer]:
        if isinstance(item, Buffer):
            return writers.get(item, ()) if item.role != "argument" else ()
        if isinstance(item, Kernel):
            return item.loads
        return (*item.operands, item.buffer) if isinstance(item, Load) else item.operands

    depth: dict[Value | Kernel | Buffer, int] = {}
    roots: list[Value | Kernel | Buffer] = [statement.store for statement in statements]
    for item in postorder(roots, needs):
        step = 1 if isinstance(item, Buffer) else 0
        depth[item] = max((depth[need] + step for need in needs(item)), default=0)

    last: dict[Buffer, int] = {}
    for store in (statement.store for statement in statements):
        last[store.buffer] = max(last.get(store.buffer, 0), depth[store])
    found: dict[int, list[Statement]] = {}
    for statement in statements:
        # A fill needs nothing, so it can wait for the last kernel that writes its buffer.
        number = last[statement.store.buffer] if is_fill(statement) else depth[statement.store]
        found.setdefault(number, []).append(statement)
    return [found[number] for number in sorted(found)]
