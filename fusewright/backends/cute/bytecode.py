"""Bytecode for a package that was installed without any, as uv and `pip --no-compile` leave it.

Python takes longer to compile the DSL's 350,000 lines than the DSL takes to build a kernel. So a
build server compiles them on all cores, and keeps the result in the cache.
"""

from __future__ import annotations

import compileall
import importlib.util
import multiprocessing
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import machinery
from pathlib import Path
from types import CodeType


@contextmanager
def _kept_in(folder: Path) -> Iterator[None]:
    before, sys.pycache_prefix = sys.pycache_prefix, str(folder)
    try:
        yield
    finally:
        sys.pycache_prefix = before


def _without_bytecode(files: Sequence[str]) -> list[str]:
    return [file for file in files if not os.path.exists(importlib.util.cache_from_source(file))]


def _compile(files: Sequence[str]) -> None:
    for file in files:
        compileall.compile_file(file, quiet=2)


def _compile_in_parallel(files: Sequence[str], cores: int) -> None:
    files = sorted(files, key=os.path.getsize, reverse=True)
    fork = multiprocessing.get_context("fork")
    shares = (files[first::cores] for first in range(min(cores, len(files))))
    processes = [fork.Process(target=_compile, args=(share,)) for share in shares]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


def provide(package: str, folder: Path, cores: int) -> None:
    """Make later imports from `package` find bytecode, in `folder` if it has none of its own."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        return
    root = Path(spec.origin).parent
    lacking = _without_bytecode([str(file) for file in root.rglob("*.py")])
    if not lacking:
        return
    from filelock import FileLock

    with FileLock(folder / "lock"), _kept_in(folder):
        _compile_in_parallel(_without_bytecode(lacking), cores)

    class Loader(machinery.SourceFileLoader):
        def get_code(self, fullname: str) -> CodeType | None:
            if self.path not in lacking:
                return super().get_code(fullname)
            with _kept_in(folder):
                return super().get_code(fullname)

    def finder(path: str) -> machinery.FileFinder:
        if not Path(path).is_relative_to(root):
            raise ImportError(path)
        extensions = machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES
        return machinery.FileFinder(path, extensions, (Loader, machinery.SOURCE_SUFFIXES))

    sys.path_hooks.insert(0, finder)
