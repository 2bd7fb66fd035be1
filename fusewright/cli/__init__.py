"""The `fusewright` command."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from fusewright import __version__
from fusewright.backends.released import templates_of
from fusewright.cli.cache import clear_cache, list_cache
from fusewright.cli.doctor import doctor
from fusewright.cli.sources import lower_source, read_graph, tune_source
from fusewright.conformance import suite
from fusewright.demo import demo
from fusewright.driver.page import page
from fusewright.driver.registry import REFERENCE, backend_for
from fusewright.ir.errors import FusewrightError
from fusewright.ir.printer import format_ir
from fusewright.ir.target import TARGETS, find_target
from fusewright.passes import PASSES, run_passes
from fusewright.passes.context import Context
from fusewright.runtime.cache import cache_folder

_RETIRED_PASSES = {"partition": ["fuse"], "fuse_blocks": []}
"""Names that `opt` has offered, with the passes that now do their work."""
_LONGEST_TIMEOUT = 2_000_000
"""The limit in seconds, since the system counts a wait in 32 bits of milliseconds."""


def _explain(options: argparse.Namespace) -> int:
    lowered = lower_source(options.function, options.arguments, options.target)
    if options.html:
        try:
            options.html.write_text(page(lowered), encoding="utf-8", errors="backslashreplace")
        except OSError as problem:
            raise FusewrightError(
                f"Cannot write {options.html}: {problem.strerror}. Give `--html` another file."
            ) from None
        print(f"wrote {options.html}")
        return 0
    print(lowered.explain())
    for number, kernel in enumerate(lowered.kernels if options.source else ()):
        print(f"\n# kernel {number}\n{kernel.source}")
    return 0


def _build(options: argparse.Namespace) -> int:
    lower_source(options.function, options.arguments, options.target).compile().save(options.output)
    print(f"wrote {options.output} for {options.target}")
    return 0


def _tune(options: argparse.Namespace) -> int:
    if options.build:
        lowered = lower_source(options.function, options.arguments, options.target)
        print(f"built {lowered.compile_candidates()} candidates into {cache_folder()}")
    else:
        print(tune_source(options.function, options.arguments))
    return 0


def _opt(options: argparse.Namespace) -> int:
    graph, target = read_graph(options.file), find_target(options.target)
    given = filter(None, map(str.strip, options.passes.split(",")))
    names = [name for each in given for name in _RETIRED_PASSES.get(each, [each])]
    backend = backend_for(target)
    context = Context(
        backend, target, templates_of(backend, target), reassociate=options.reassociate
    )
    stages = [graph, *(ir for _, ir in run_passes(graph, context, names))]
    print(format_ir(stages[-1]), end="")
    return 0


def _conformance(options: argparse.Namespace) -> int:
    names = suite.select(options.cases)
    if options.list:
        print("\n".join(names))
        return 0
    local = None if options.build or options.backend == REFERENCE else suite.gpu_target()
    target = options.target or (local if local in TARGETS else None) or "sm90"
    if options.backend != REFERENCE:
        backend_for(find_target(target), options.backend)
    job = suite.Job(target, options.backend, options.build, options.run)
    outcomes: Counter[str] = Counter()
    for name, outcome, details in suite.run_suite(
        names, job, max(options.jobs, 0), options.timeout
    ):
        print(f"{name}: {outcome}" + (f"\n  {details}" if details else ""), flush=True)
        outcomes[outcome] += 1
    print("; ".join(f"{count} {outcome}" for outcome, count in outcomes.items()))
    return 1 if suite.FAILED in outcomes else 0


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= _LONGEST_TIMEOUT:
            return float(text)
    raise argparse.ArgumentTypeError(f"give a positive number of seconds, up to {_LONGEST_TIMEOUT}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fusewright", description="A fusing GPU kernel compiler.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="command")

    targeted = argparse.ArgumentParser(add_help=False)
    targeted.add_argument("--target", choices=TARGETS, default="sm90")
    traced = argparse.ArgumentParser(add_help=False, parents=[targeted])
    traced.add_argument("function", help="path/to/file.py:name or package.module:name")
    traced.add_argument(
        "arguments", nargs="*", help="such as 'bf16[4096,1024]', 'bf16[64,8].T', 0.5 or eps=1e-6"
    )

    command = commands.add_parser("demo", help="run a fused GEMM + SwiGLU beside PyTorch")
    command.set_defaults(action=lambda _: demo())

    command = commands.add_parser("explain", parents=[traced], help="show a function's kernels")
    command.add_argument("--source", action="store_true", help="print the emitted code too")
    command.add_argument(
        "--html",
        nargs="?",
        type=Path,
        const="explain.html",
        metavar="FILE",
        help="write a page with a drawing, the passes and the code; default: %(const)s",
    )
    command.set_defaults(action=_explain)

    command = commands.add_parser("build", parents=[traced], help="compile a function to a bundle")
    command.add_argument("-o", "--output", type=Path, required=True, help="the bundle's folder")
    command.set_defaults(action=_build)

    command = commands.add_parser("tune", parents=[traced], help="time schedules, keep the best")
    command.add_argument("--build", action="store_true", help="only compile them; needs no GPU")
    command.set_defaults(action=_tune)

    command = commands.add_parser(
        "doctor", help="report the GPU, the toolchains and what is missing"
    )
    command.set_defaults(action=lambda _: doctor())

    command = commands.add_parser("cache", help="list or clear the built kernels")
    command.add_argument("verb", nargs="?", choices=("list", "clear"), default="list")
    command.add_argument("--tuning", action="store_true", help="clear the tuning records too")
    command.set_defaults(
        action=lambda o: list_cache() if o.verb == "list" else clear_cache(o.tuning)
    )

    command = commands.add_parser("opt", parents=[targeted], help="run passes on Graph text")
    command.add_argument("file", help="Graph text, or - for standard input")
    command.add_argument("--passes", default=",".join(PASSES), help="default: %(default)s")
    command.add_argument("--reassociate", action="store_true", help="as in `fw.fuse`")
    command.set_defaults(action=_opt)

    command = commands.add_parser("conformance", help="check a backend")
    command.add_argument(
        "--target",
        choices=TARGETS,
        help="default: the local GPU; without one or with --build, sm90",
    )
    command.add_argument("cases", nargs="*", help="patterns such as 'swiglu-*'; default: all")
    command.add_argument("--backend", help="'reference' runs on the CPU")
    where = command.add_mutually_exclusive_group()
    where.add_argument("--build", type=Path, metavar="DIR", help="save bundles, and run nothing")
    where.add_argument("--run", type=Path, metavar="DIR", help="run the bundles of --build")
    where.add_argument("--list", action="store_true", help="print the names of the cases")
    jobs = min(os.cpu_count() or 1, 8)
    command.add_argument("--jobs", type=int, default=jobs, help="processes; 0 runs all in this one")
    command.add_argument("--timeout", type=_seconds, default=300, help="seconds for each case")
    command.set_defaults(action=_conformance)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        status = int(options.action(options))
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader has gone, as after `| head`. Python would flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except FusewrightError as problem:
        # With no line of the user's in play, the nearest frame is only the launcher script's.
        launcher = problem.origin is None or problem.origin.path in (sys.argv[0], "<frozen runpy>")
        print(f"error: {problem.message if launcher else problem}", file=sys.stderr)
        return 1
