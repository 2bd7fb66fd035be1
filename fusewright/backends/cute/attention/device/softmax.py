"""The online softmax of a thread's two queries, over the scores that a generated body gives."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32

from fusewright.backends.cute.attention.device.problem import Attention, ScoreBody
from fusewright.backends.cute.attention.device.scheduler import keys_of_query, query_line
from fusewright.backends.cute.conventions import POSITION
from fusewright.backends.cute.device import ops
from fusewright.backends.cute.device.control import Value, Variable, first_true, imax, select, when
from fusewright.backends.cute.gemm.device.prologue import Line, Place, Source
from fusewright.backends.cute.gemm.device.wgmma import FRAGMENT, register

_LARGEST_FOLDED = 1024.0
"""Up to this exponent, rounding it costs a weight less than 0.005%."""


@dataclass(eq=False, kw_only=True)
class _Score(Place):
    """One query with one key."""

    products: Sequence[Value]
    above: _Score | None
    """The same key with the thread's first query."""

    def product(self, number: int) -> Value:
        return self.products[number]

    def load(self, source: Source) -> Value:
        """A look-up in a table has a clamped position, and so needs no test of the key."""
        if not source.position or source.every > 1 or self.k.keys() & source.memories[0].strides:
            return super().load(source)
        return self.line.view(source).at({POSITION: source.position(self)}).load()

    def load_for_key(self, source: Source) -> Value:
        """A load that is the same for every query."""
        return (self.above or self).load(source)


class _Query:
    def __init__(self, problem: Attention, batch: Value, row: Value) -> None:
        self.place = Place(query_line(problem, batch, row))
        self.keys = keys_of_query(problem, self.place)
        self.known = Place(self.place.line)
        """Its memo has what the scores of all keys share."""
        for function in (each for body in problem.bodies for each in body.per_query):
            function(self.known)
        self.top, self.total = Variable(Float32(-math.inf)), Variable(Float32(0))
        """The largest score so far, and this thread's share of the sum around it."""


def rescale(sums: Sequence[Variable], factors: Sequence[Value]) -> None:
    for row, factor in enumerate(factors):
        for cell in (sums[register(row, n)] for n in range(len(sums) // 2)):
            cell.set(cell.get() * factor)


class OnlineSoftmax:
    """Scores leave out the body's `scale`, which one FMA applies together with the maximum."""

    def __init__(self, problem: Attention, batch: Value, rows: Sequence[Value], keys: int) -> None:
        """A warp takes so many `keys` in each step."""
        self.problem, self.keys, self.lane = problem, keys, cute.arch.lane_idx()
        self.queries = [_Query(problem, batch, row) for row in rows]
        self.columns = range(keys // FRAGMENT.lanes_per_row)
        self.to_exponent = Float32(problem.scores.scale * math.log2(math.e))
        self.takes_shortcut: list[Value] = []
        """If there is a shortcut, whether all the queries of the warp take it."""
        if short := problem.shortcut:
            first, second = (short.condition(x.place) == short.holds for x in self.queries)
            self.takes_shortcut.append(cute.arch.vote_all_sync(first & second))

    def _scores(self, products: Sequence[Sequence[Variable]], first_key: Value) -> list[Variable]:
        """In the order of the accumulators."""
        scores = [Variable(cell.get()) for cell in products[0]]
        for way in first_true(self.takes_shortcut):
            self._evaluate(self.problem.bodies[way], products, first_key, scores)
        return scores

    def _evaluate(
        self,
        body: ScoreBody,
        products: Sequence[Sequence[Variable]],
        first_key: Value,
        scores: Sequence[Variable],
    ) -> None:
        problem = self.problem
        starts = [(Line(x.place.line.point), dict(x.known.memo)) for x in self.queries]
        for column in self.columns:
            offset, above = FRAGMENT.col(0, column), None
            point, inside = problem.k.point(first_key + offset), offset < problem.k.size - first_key
            for row, (line, memo) in enumerate(starts):
                own = [each[register(row, column)].get() for each in products]
                at = _Score(line, point, inside, offset, memo, products=own, above=above)
                scores[register(row, column)].set(body.value(at))
                above = at

    def _mask(self, rows: Sequence[Sequence[Variable]], start: Value, first_key: Value) -> None:
        """A warp whose queries all see the whole step tests nothing."""
        end = start + self.keys
        first, second = ((start < x.keys.first) | (x.keys.end < end) for x in self.queries)
        with when(cute.arch.vote_any_sync(first | second)):
            for query, scores in zip(self.queries, rows, strict=True):
                skipped, left = (bound - first_key for bound in query.keys)
                for column, score in enumerate(scores):
                    offset = FRAGMENT.col(0, column)
                    seen = offset < left
                    if self.problem.first:
                        seen = Uint32(offset - skipped) < Uint32(imax(left - skipped, Int32(0)))
                    score.set(select(seen, score.get(), -math.inf))

    def _exponents(
        self, rows: Sequence[Sequence[Variable]], shifts: Sequence[Value]
    ) -> list[Value]:
        """What each row's FMA subtracts. A shift that would round too much is subtracted first."""
        exponents = [shift * self.to_exponent for shift in shifts]
        is_large = [ops.absolute(exponent) > _LARGEST_FOLDED for exponent in exponents]
        with when(cute.arch.vote_any_sync(is_large[0] | is_large[1])):
            for scores, shift, large in zip(rows, shifts, is_large, strict=True):
                for score in scores:
                    score.set(score.get() - select(large, shift, 0))
        return [select(large, 0, x) for large, x in zip(is_large, exponents, strict=True)]

    def step(
        self, products: Sequence[Sequence[Variable]], start: Value
    ) -> tuple[list[Variable], list[Value]]:
        """The weights of the keys from `start` on, and for each row the factor of earlier sums."""
        first_key = start + FRAGMENT.col(self.lane, 0)
        weights, shifts, factors = self._scores(products, first_key), [], []
        rows = [[weights[register(row, n)] for n in self.columns] for row in range(2)]
        self._mask(rows, start, first_key)
        for query, scores in zip(self.queries, rows, strict=True):
            top = ops.reduce("max", [*(score.get() for score in scores), query.top.get()])
            top = ops.reduce_lanes("max", top, 1, FRAGMENT.lanes_per_row)
            shifts.append(select(top == -math.inf, 0, top))
            factors.append(ops.exp2((query.top.get() - shifts[-1]) * self.to_exponent))
            query.top.set(top)
        each = zip(self.queries, rows, self._exponents(rows, shifts), factors, strict=True)
        for query, scores, exponent, factor in each:
            for score in scores:
                score.set(ops.exp2(ops.fma(score.get(), self.to_exponent, -exponent)))
            added = ops.reduce("sum", (score.get() for score in scores))
            query.total.set(ops.fma(query.total.get(), factor, added))
        return weights, factors

    def combine(self, row: int, tops: Sequence[Value], totals: Sequence[Value]) -> list[Value]:
        """Take several warps' statistics of a row, and give the factor of each one's sums."""
        query, top = self.queries[row], ops.reduce("max", tops)
        shift = select(top == -math.inf, 0, top)
        factors = [ops.exp2((own - shift) * self.to_exponent) for own in tops]
        query.top.set(top)
        query.total.set(ops.reduce("sum", map(operator.mul, factors, totals)))
        return factors

    def finish(self) -> None:
        """Hand the statistics to the epilogue."""
        problem, lanes = self.problem, FRAGMENT.lanes_per_row
        problem.statistics["max"].rows = [x.top.get() * problem.scores.scale for x in self.queries]
        problem.statistics["sum"].rows = [
            ops.reduce_lanes("sum", x.total.get(), 1, lanes) for x in self.queries
        ]
