"""A traced function on its way to kernels."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fusewright.driver import progress
from fusewright.driver.explain import explain
from fusewright.driver.pool.batch import build_all
from fusewright.driver.self_tests import make_self_test
from fusewright.driver.tuning import Tuner, with_records
from fusewright.ir.backend import JitBackend, NativeBackend
from fusewright.ir.errors import FusewrightError
from fusewright.ir.graph import Graph
from fusewright.ir.interface import Interface
from fusewright.ir.kernels import Kernel, Variant
from fusewright.ir.printer import format_graph, format_ir
from fusewright.ir.program import Program
from fusewright.ir.regions import LARGEST
from fusewright.ir.target import Target
from fusewright.passes import run_passes
from fusewright.passes.context import Context
from fusewright.runtime import cache
from fusewright.runtime.compiled import Compiled, InProcess
from fusewright.runtime.plan import Plan, make_plan
from fusewright.runtime.self_test import SelfTest


@dataclass(frozen=True)
class EmittedKernel:
    source: str
    """Of the variant for many rows."""


class _Dump:
    """The folder that FUSEWRIGHT_DUMP gives one graph, if it is set."""

    def __init__(self, graph: Graph) -> None:
        self.folder = None
        if root := os.environ.get("FUSEWRIGHT_DUMP"):
            name, text = re.sub(r"\W+", "_", graph.name).strip("_"), format_graph(graph)
            self.folder = Path(root, f"{name}-{cache.digest(text.encode())[:8]}")

    def write(self, name: str, text: str) -> None:
        assert self.folder is not None
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text, encoding="utf-8")
        except OSError as problem:
            raise FusewrightError(
                f"Cannot write to {self.folder}: {problem.strerror}. "
                "Set FUSEWRIGHT_DUMP to a folder that you can write to."
            ) from problem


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
        self, graph: Graph, interface: Interface, context: Context, symbols: dict[str, int]
    ) -> None:
        self._graph, self._interface = graph, interface
        self._context, self._symbols = context, symbols
        dump = _Dump(graph)
        if dump.folder:
            dump.write("0-trace.txt", format_graph(graph, origins=True))
        for number, (name, ir) in enumerate(run_passes(graph, context), start=1):
            if dump.folder:
                dump.write(f"{number}-{name}.txt", format_ir(ir, origins=True))
        assert isinstance(ir, Program)
        self._program = with_records(ir, context)
        for number, kernel in enumerate(self._program.kernels if dump.folder else ()):
            for choice, variant in enumerate(kernel.variants):
                name = f"kernel{number}-variant{choice}{context.backend.source_suffix}"
                dump.write(name, self._source(kernel, variant))

    def _source(self, kernel: Kernel, variant: Variant) -> str:
        """The source of a variant, or of the first of its steps if it is split."""
        for step in kernel.steps(variant):
            return self._source(step, step.variants[0])
        return self._context.template(kernel).emit(variant)

    @functools.cached_property
    def kernels(self) -> list[EmittedKernel]:
        """In launch order."""
        return [EmittedKernel(self._source(k, k.untuned(LARGEST))) for k in self._program.kernels]

    def explain(self) -> str:
        """The kernels, the bytes that each moves, and why each edge between them is not fused."""
        return explain(self._program, self._context, self._symbols)

    def compile(self) -> Compiled:
        """Build every variant, or find it in the cache. This needs no GPU."""
        return self._compile(self._program)

    def compile_candidates(self) -> int:
        """Fill the cache with what `tune` would time on these sizes, and return their number."""
        return self._tuner().build_all()

    def _tuner(self) -> Tuner:
        build_all = functools.partial(self._compile_all, patience=0)
        return Tuner(self._program, self._context, self._symbols, self._compile, build_all)

    def _compile(self, program: Program) -> Compiled:
        (compiled,) = self._compile_all([program], progress.PATIENCE)
        return compiled

    def _compile_all(self, programs: Sequence[Program], patience: float) -> list[Compiled]:
        """Build all their variants in one batch, with a progress bar after `patience` seconds."""
        backend, target = self._context.backend, self._context.target
        bar = functools.partial(progress.Progress, self._program.name, patience=patience)
        if isinstance(backend, JitBackend):
            plans = [self._plan(program, lambda source: source) for program in programs]
            sources = dict.fromkeys(source for _, self_tests in plans for source in self_tests)
            functions = {}
            with bar(len(sources)) as shown:
                for source in sources:
                    functions[source] = backend.load(source, target)
                    shown.update()
            device = backend.device()
            return [
                InProcess(
                    plan, {s: functions[s] for s in self_tests}, self_tests, backend.name, device
                )
                for plan, self_tests in plans
            ]
        if not isinstance(backend, NativeBackend):
            raise FusewrightError(
                f"The backend {backend.name!r} can only emit source. Give it `fingerprint`, "
                "`toolchain` and `build`, or else `device` and `load`."
            )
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
            Compiled(plan, {key: cache.library_of(recipes[key]) for key in self_tests}, self_tests)
            for plan, self_tests in plans
        ]

    def _plan(
        self, program: Program, name_of: Callable[[str], str]
    ) -> tuple[Plan, dict[str, Callable[[], SelfTest]]]:
        """With a self-test for each distinct source, under the name that the plan knows it by."""
        target = self._context.target
        self_tests: dict[str, Callable[[], SelfTest]] = {}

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
