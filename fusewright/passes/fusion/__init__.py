"""Graph to Program: decide what becomes one kernel.

The graph is taken a stage at a time, in topological order. Each stage's GEMM is offered the work
that follows from it, and a minimum cut picks what the stage stores for later ones. Row kernels take
all that is left. A refusal stores one value and is the reason that `explain` prints. It never
undoes an earlier stage, and any value can go through memory, so fusion cannot fail.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Container, Sequence

from fusewright.ir.definitions import inlined
from fusewright.ir.graph import Graph, Node, postorder
from fusewright.ir.kernels import Buffer, Kernel, buffers_of
from fusewright.ir.program import Program
from fusewright.passes.context import Context
from fusewright.passes.fusion.attention.matching import with_attention
from fusewright.passes.fusion.axes import AxisPool
from fusewright.passes.fusion.barriers import limit_recomputation, store_addressed
from fusewright.passes.fusion.gemm.heads import with_halves_joined_first
from fusewright.passes.fusion.gemm.rule import gemm_group
from fusewright.passes.fusion.gemm.siblings import with_siblings_joined, with_single_values_joined
from fusewright.passes.fusion.memory import Memory, Readers, result_buffers
from fusewright.passes.fusion.operands import (
    objection_to_alone,
    store_attention_operands,
    store_operands,
)
from fusewright.passes.fusion.order import in_order
from fusewright.passes.fusion.ragged_k import with_ragged_k_decomposed
from fusewright.passes.fusion.row.across_rows import needless_totals, reductions_across_rows
from fusewright.passes.fusion.row.rule import RowRule, is_fill, with_fill
from fusewright.passes.fusion.row.work import RowWork, waves
from fusewright.passes.fusion.stages import Stage, in_stage_order, stages_of
from fusewright.passes.fusion.statements import Output, Statement
from fusewright.passes.fusion.sums import PRODUCTS, with_matmul_sums
from fusewright.passes.fusion.traffic import cheapest_to_store

__all__ = ["fuse", "result_buffers"]

_CHEAPER = "a later kernel would read more to compute it again"
_MOST_TRIALS = 3
"""Row work is planned this often without the column reductions that failed, and then with none."""


def _with_products(graph: Graph, context: Context) -> tuple[Graph, dict[Node, str]]:
    """With each attention and each sum of matmuls as one product, if the backend takes it.

    Also returns the matmuls of those that it does not take, with its objection.
    """
    objection_to = functools.partial(objection_to_alone, context.declines)
    graph = with_ragged_k_decomposed(graph, objection_to)
    graph, scores = with_attention(graph, context.reassociate, objection_to)
    graph, sums = with_matmul_sums(graph, objection_to)
    return graph, scores | sums


def _store_row_work(stage: Stage, epilogue: Container[Node], memory: Memory) -> None:
    """Of the row work that a stage does anyway, store what later stages had better not repeat."""

    def is_row_work(node: Node) -> bool:
        return node in stage.nodes and node not in epilogue and node not in memory.arguments

    ends = (*(output.value for output in stage.outputs), *filter(memory.holds, stage.nodes))
    made = dict.fromkeys(
        postorder(filter(is_row_work, ends), lambda node: [*filter(is_row_work, node.operands)])
    )
    needed = {x: _CHEAPER for x in made if any(user not in made for user in stage.users[x])}
    for node in cheapest_to_store(needed, made, memory.holds, stage.results, in_epilogue=False):
        memory.store(node, _CHEAPER, Readers.LATER_STAGES)


def _with_fills(
    gemms: list[Kernel], statements: Sequence[Statement], context: Context
) -> list[Statement]:
    """Add each fill to a GEMM that writes the rest of its buffer, and return the others."""
    writers = {b: number for number, gemm in enumerate(gemms) for b in buffers_of(gemm.stores)}
    others = []
    for statement in statements:
        buffer = statement.store.buffer
        rides = buffer in writers and is_fill(statement)
        if rides and not context.declines(filled := with_fill(gemms[writers[buffer]], statement)):
            gemms[writers[buffer]] = filled
        else:
            others.append(statement)
    return others


def _with_row_kernels(
    gemms: Sequence[Kernel], leftovers: Sequence[Statement], work: RowWork, outputs: list[Output]
) -> list[Kernel]:
    """The GEMMs, and row kernels for `outputs` and for all that the GEMMs need or left over."""
    kernels = list(gemms)
    stores = [*(s for gemm in gemms for s in gemm.stores), *(s.store for s in leftovers)]
    statements = [*leftovers, *work.statements(outputs, stores)]
    statements = _with_fills(kernels, statements, work.rule.context)
    return [*kernels, *(k for wave in waves(statements, kernels) for k in work.rule.kernels(wave))]


def _overwritten(graph: Graph, memory: Memory) -> set[Buffer]:
    """The arguments of which a write replaces every element."""
    plain = (place for place, value in graph.writes if value.op != "scatter")
    return {memory.arguments[place] for place in plain if place in memory.arguments}


def fuse(graph: Graph, context: Context) -> Program:
    context.check_ops(graph)
    graph, declined = _with_products(with_halves_joined_first(inlined(graph)), context)
    memory, pool = Memory(graph), AxisPool()
    outputs = [
        *map(Output, graph.results, memory.results),
        *(Output(value, place) for place, value in graph.writes),
    ]
    values = [output.value for output in outputs]
    nodes = in_stage_order(values)
    store_addressed(nodes, memory)
    for node in nodes:
        if node.op in ("attention", "scores"):
            store_attention_operands(node, memory)
        elif node.op in PRODUCTS:
            store_operands(node, memory, context.declines)
    limit_recomputation(nodes, values, memory)

    stages = stages_of(nodes, outputs, memory)
    _store_row_work(stages[0], (), memory)
    groups = []
    for stage in stages[1:]:
        objection = declined.get(stage.products[0])
        group = gemm_group(stage, memory, pool, context.declines, objection)
        groups.append((stage, group))
        _store_row_work(stage, group.members, memory)
    gemms: list[Kernel] = [*with_siblings_joined(groups, context.declines)]

    rows = RowRule(context)
    taken = {output for _, group in groups for output in group.outputs}
    leftovers = [statement for _, group in groups for statement in group.leftovers]
    in_gemms = {node for _, group in groups for node in group.members}
    across = reductions_across_rows((node for node in nodes if node not in in_gemms), memory)
    for trial in itertools.count(1):
        work = RowWork(memory.copy(), pool, rows, stages[0].numbers, across)
        unordered = _with_row_kernels(
            gemms, leftovers, work, [x for x in outputs if x not in taken]
        )
        failed = work.given_up.union(map(work.memory.contents.get, needless_totals(unordered)))
        if not failed:
            break
        across = {x: across[x] for x in across if x not in failed and trial < _MOST_TRIALS}
    memory = work.memory

    ordered, copies = in_order(unordered, memory, _overwritten(graph, memory))
    kernels = tuple(with_single_values_joined([*ordered, *rows.kernels(copies)], context.declines))
    arguments, results = tuple(memory.arguments.values()), tuple(memory.results)
    return Program(graph.name, arguments, results, kernels, graph.guards, memory.explained())
