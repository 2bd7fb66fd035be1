"""A traced function on its way to kernels."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from fusewright.driver import progress
from fusewright.driver.dump import dump_folder, write_dump
from fusewright.driver.earlier_kernels import EarlierKernels
from fusewright.driver.explain import explain
from fusewright.driver.forecast import Forecast, forecast
from fusewright.driver.pool.batch import build_all
from fusewright.driver.recorded import with_records
from fusewright.driver.self_tests import make_self_test
from fusewright.driver.tuning import Tuner
from fusewright.ir.backend import JitBackend, NativeBackend
from fusewright.ir.errors import FusewrightError
from fusewright.ir.graph import Graph
from fusewright.ir.interface import Interface
from fusewright.ir.kernels import Kernel, Variant
from fusewright.ir.printer import format_graph, format_ir
from fusewright.ir.program import Program
from fusewright.ir.target import Target
from fusewright.passes import run_passes
from fusewright.passes.context import Context
from fusewright.runtime import cache, records
from fusewright.runtime.compiled import Compiled, InProcess
from fusewright.runtime.plan import Plan, make_plan
from fusewright.runtime.self_test import SelfTest


@dataclass(frozen=True)
class EmittedKernel:
    source: str
    """The source of the variant that serves the largest sizes."""


_SelfTests: TypeAlias = dict[str, Callable[[], SelfTest]]
"""Makes the self-test of each of a plan's kernels, under the plan's name for that kernel."""


def _recipe(backend: NativeBackend, source: str, target: Target) -> cache.Recipe:
    return cache.Recipe(
        source,
        backend.source_suffix,
        backend.fingerprint(target),
        backend.toolchain(),
        lambda path, library: backend.build(path, library, target),
    )


class Lowered:
    """The kernels of one function for one target. Making this needs no GPU and no compiler."""

    def __init__(
        self,
        graph: Graph,
        interface: Interface,
        context: Context,
        symbols: dict[str, int],
        as_released: Callable[[], Graph] | None = None,
    ) -> None:
        """`as_released` makes the graph as the release traced it, to find its tuning records."""
        self._graph, self._interface = graph, interface
        self._context, self._symbols = context, symbols
        self._explain_training: Callable[[], str] | None = None
        if dump := dump_folder(graph):
            write_dump(dump / "0-trace.txt", format_graph(graph, origins=True))
        for number, (name, ir) in enumerate(run_passes(graph, context), start=1):
            if dump:
                write_dump(dump / f"{number}-{name}.txt", format_ir(ir, origins=True))
        assert isinstance(ir, Program)
        self._program = ir
        if os.path.isdir(records.folder()):
            earlier = EarlierKernels([graph, as_released()] if as_released else [graph], context)
            self._program = with_records(ir, context, earlier)
        if dump:
            self._dump_sources(dump)

    def _dump_sources(self, folder: Path) -> None:
        for number, kernel in enumerate(self._program.kernels):
            for choice, variant in enumerate(kernel.variants):
                name = f"kernel{number}-variant{choice}{self._context.backend.source_suffix}"
                write_dump(folder / name, self._source(kernel, variant))

    def _source(self, kernel: Kernel, variant: Variant) -> str:
        """The source of a variant, or of the first of its steps if it is split."""
        for step in kernel.steps(variant):
            return self._source(step, step.variants[0])
        return self._context.template(kernel).emit(variant)

    @functools.cached_property
    def kernels(self) -> list[EmittedKernel]:
        """The function's kernels, in launch order."""
        return [EmittedKernel(self._source(k, k.untuned(math.inf))) for k in self._program.kernels]

    def explain(self) -> str:
        """The kernels, their bytes and estimated times, and why each edge is not fused.

        If an argument required gradients, the two passes of training follow.
        """
        text = explain(self._program, self._context, self._forecast())
        return f"{text}\n\n{self._explain_training()}" if self._explain_training else text

    def _forecast(self) -> Forecast:
        return forecast(self._interface, self._program, self._context, self._symbols)

    def compile(self) -> Compiled:
        """Build every variant, or find it in the cache. This needs no GPU."""
        return self._compile(self._program)

    def compile_candidates(self) -> int:
        """Fill the cache with what `tune` would time on these sizes, and return their number."""
        return self._tuner().build_all()

    def _tuner(self) -> Tuner:
        prebuild = functools.partial(self._compile_all, patience=0)
        return Tuner(self._program, self._context, self._symbols, self._compile, prebuild)

    def _compile(self, program: Program) -> Compiled:
        (compiled,) = self._compile_all([program], progress.PATIENCE)
        return compiled

    def _compile_all(self, programs: Sequence[Program], patience: float) -> list[Compiled]:
        """Build all their variants in one batch, with a progress bar after `patience` seconds."""
        backend = self._context.backend
        bar = functools.partial(
            progress.Progress, f"building {self._program.name}", patience=patience
        )
        if isinstance(backend, JitBackend):
            return self._load_all(backend, programs, bar)
        if isinstance(backend, NativeBackend):
            return self._build_all(backend, programs, bar)
        raise FusewrightError(
            f"The backend {backend.name!r} can only emit source. Give it `fingerprint`, "
            "`toolchain` and `build`, or else `device` and `load`."
        )

    def _load_all(
        self,
        backend: JitBackend,
        programs: Sequence[Program],
        bar: Callable[[int], progress.Progress],
    ) -> list[Compiled]:
        plans = [self._plan(program, lambda source: source) for program in programs]
        sources = dict.fromkeys(source for _, tests in plans for source in tests)
        loaded = {}
        with bar(len(sources)) as shown:
            for source in sources:
                loaded[source] = backend.load(source, self._context.target)
                shown.update()
        return [
            InProcess(plan, {s: loaded[s] for s in tests}, tests, backend.name, backend.device())
            for plan, tests in plans
        ]

    def _build_all(
        self,
        backend: NativeBackend,
        programs: Sequence[Program],
        bar: Callable[[int], progress.Progress],
    ) -> list[Compiled]:
        target = self._context.target
        recipes: dict[str, cache.Recipe] = {}

        def key_of(source: str) -> str:
            recipe = _recipe(backend, source, target)
            recipes[key := recipe.key] = recipe
            return key

        plans = [self._plan(program, key_of) for program in programs]
        if missing := [recipe for recipe in recipes.values() if not cache.has(recipe)]:
            with bar(len(missing)) as shown:
                build_all(missing, backend, target, shown.update)
        return [
            Compiled(plan, {key: cache.library_of(recipes[key]) for key in tests}, tests)
            for plan, tests in plans
        ]

    def _plan(self, program: Program, name_of: Callable[[str], str]) -> tuple[Plan, _SelfTests]:
        """`name_of` gives the name by which the plan is to know the kernel with some source."""
        target = self._context.target
        self_tests: _SelfTests = {}

        def constants(kernel: Kernel) -> dict[str, int]:
            return self._context.template(kernel).constants()

        @functools.cache
        def named(kernel: Kernel, variant: Variant) -> str:
            name = name_of(self._source(kernel, variant))
            if name not in self_tests:
                self_tests[name] = functools.partial(
                    make_self_test,
                    program,
                    kernel,
                    variant,
                    self._symbols,
                    constants(kernel).values(),
                )
            return name

        return make_plan(self._interface, program, target.name, named, constants), self_tests
