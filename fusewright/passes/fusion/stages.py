"""Sort a graph's values into stages, each of which starts with one GEMM."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from fusewright.ir.graph import Node, dependants, elements_of, postorder, reachable
from fusewright.ir.ops import POINTWISE
from fusewright.passes.fusion.memory import Memory
from fusewright.passes.fusion.statements import Output
from fusewright.passes.fusion.sums import PRODUCTS, operand_pairs

_MOST_SIBLINGS = 8


@dataclass
class Stage:
    """The values whose latest GEMM is this stage's. Stage 0 has those that need no GEMM.

    A stage only ever waits for lower ones, so its kernels form no cycle with theirs.
    """

    number: int
    numbers: Mapping[Node, int]
    """The stage of every value of the graph."""
    users: Mapping[Node, Sequence[Node]]
    results: Container[Node]
    nodes: dict[Node, None] = field(default_factory=dict)
    """A set, in topological order."""
    products: list[Node] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)

    def waits_for(self, nodes: Iterable[Node]) -> int:
        """The latest other stage that any of `nodes` needs."""
        stages = (self.numbers[operand] for node in nodes for operand in node.operands)
        return max((number for number in stages if number != self.number), default=0)


def operand_kinds(product: Node) -> Hashable:
    """Equal for products that one mainloop can compute: all but their weights are the same."""

    def kind(b: Node) -> Hashable:
        scales = b.operands[1:] if elements_of(b) is not b else ()
        layout = (b.attrs.get(name) for name in ("block", "codes", "swizzled") if scales)
        varying = tuple(size != 1 for x in scales for size in x.shape)
        return elements_of(b).dtype, b.shape[:-1], *layout, varying

    offsets = product.operands[2:] if product.op == "matmul" else product.attrs.get("factor")
    return offsets, product.attrs.get("ragged"), *((a, kind(b)) for a, b in operand_pairs(product))


def in_stage_order(roots: Sequence[Node]) -> list[Node]:
    """A topological order in which the GEMM that can host a value in its epilogue comes last.

    In `x @ v / (x @ w).amax(-1)`, the division must wait for all of `x @ w`, so that goes first.
    """
    nodes = reachable(roots)
    after_product = dependants((node for node in nodes if node.op in PRODUCTS), nodes)
    waits: set[Node] = set()

    def must_finish(operand: Node, user: Node) -> bool:
        spread = user.op in POINTWISE and operand.shape != user.shape
        return operand in waits or (operand in after_product and (spread or user.op == "reduce"))

    for node in nodes:
        if node.op not in PRODUCTS and any(must_finish(x, node) for x in node.operands):
            waits.add(node)
    return postorder(
        roots, lambda node: sorted(node.operands, key=lambda x: not must_finish(x, node))
    )


def stages_of(nodes: Sequence[Node], outputs: Sequence[Output], memory: Memory) -> list[Stage]:
    """Products of one A with given weights of one shape share a stage, as a gate's parts must.

    So do the parts of one attention.
    """
    numbers: dict[Node, int] = {}
    users: dict[Node, list[Node]] = {node: [] for node in nodes}
    results = {value for value, place in outputs if not isinstance(place, Node)}
    stages = [Stage(0, numbers, users, results)]
    siblings: dict[Hashable, Stage] = {}
    for node in nodes:
        stage = stages[max((numbers[operand] for operand in node.operands), default=0)]
        if node.op in PRODUCTS:
            weights = (memory.base(elements_of(b)) for _, b in operand_pairs(node))
            given = all(not numbers[b] and b not in memory.stored for b in weights)
            given |= node.op == "attention"
            kind = (operand_kinds(node), node.shape) if given else node
            host = siblings.get(kind)
            if not host or host.number <= stage.number or len(host.products) >= _MOST_SIBLINGS:
                siblings[kind] = host = Stage(len(stages), numbers, users, results)
                stages.append(host)
            stage = host
            stage.products.append(node)
        numbers[node], stage.nodes[node] = stage.number, None
        for operand in node.operands:
            users[operand].append(node)
    for output in outputs:
        stages[numbers[output.value]].outputs.append(output)
    return stages
