"""What the emitters of the plain and the transposed row skeleton share."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from fusewright.backends.body import size_text
from fusewright.backends.cutlass_cpp.body import Block, function, kind_of
from fusewright.backends.cutlass_cpp.columns import Columns
from fusewright.backends.sweeps import swept_with
from fusewright.ir.kernels import Axes, Fill, Reduce, RowKernel, Store
from fusewright.ir.sizes import Size

PATCH = "Threads::Patch at"


class RowBlock(Block[RowKernel]):
    def __init__(
        self, kernel: RowKernel, flats: Mapping[Axes, str], columns: Columns, outer: RowBlock | None
    ) -> None:
        super().__init__(kernel, flats, columns, outer)
        self.partials: dict[Reduce, str] = {}

    def sweep(self, node: Reduce, loop: RowBlock, count: Size, *template: int) -> str:
        """The total of `node`, from a loop over `count` columns that it may share with others."""
        if node not in self.partials:
            nodes = swept_with(self.kernel, node)
            terms = [loop.value(each.term) for each in nodes]
            for each, term in zip(nodes, terms, strict=True):
                kind, own = kind_of(each), self.fresh("own")
                self.partials[each] = self.declare(own, f"threads.nothing<{kind}, {each.dtype}>()")
                how = ", ".join(map(str, (kind, *template)))
                loop.lines.append(f"{own} = at.accumulate<{how}>({own}, {term});")
            self.lines.append(f"threads.sweep({size_text(count)}, {loop.as_lambda(PATCH)});")
        return f"threads.total<{kind_of(node)}>({self.partials[node]})"

    def run_function(self, threads: str, rows: Callable[[list[Store]], list[str]]) -> list[str]:
        """The body's entry point. `rows` spells the loop that makes the stores of the rows."""
        kernel = self.kernel
        once = [store for store in kernel.stores if kernel.once_per_launch(store)]
        self.compute([store for store in once if not isinstance(store, Fill)])
        loop = rows([store for store in kernel.stores if store not in once])
        for store in once:
            if isinstance(store, Fill):
                self.fill(store, "threads.spread")
            else:
                self.store(store, None, ["threads.spread.leads()"])
        run = function("FW_DEVICE void run(Threads& threads)", [*self.lines, *loop])
        return ["", f"using Threads = {threads}<Schedule>;", *run]
