"""`fusewright doctor`: what this machine can compile and run, and what it lacks."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import platform
import shutil
from collections.abc import Iterator
from typing import NamedTuple

import torch

from fusewright import __version__
from fusewright.cli.cache import summary
from fusewright.driver.registry import backend_for, find_backend
from fusewright.ir.backend import NativeBackend
from fusewright.ir.errors import FusewrightError
from fusewright.ir.target import find_target
from fusewright.runtime import cache
from fusewright.runtime.loader import cuda_runtime, target_name


class _Finding(NamedTuple):
    subject: str
    text: str
    missing: bool = False


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _pytorch() -> Iterator[_Finding]:
    if (cuda := torch.version.cuda) and cuda.partition(".")[0] != "13":
        fix = f"CUDA 13, which kernels need. This build is for CUDA {cuda}: install one for 13."
        yield _Finding("PyTorch", fix, True)


def _gpus() -> Iterator[_Finding]:
    if not torch.cuda.is_available():
        why = "PyTorch sees none" if torch.version.cuda else "this PyTorch has no CUDA"
        yield _Finding("GPU", f"{why}. Compiling and the CPU reference still work.", True)
        return
    for index in range(torch.cuda.device_count()):
        gpu, name = torch.cuda.get_device_name(index), target_name(torch.device("cuda", index))
        try:
            backend = backend_for(find_target(name)).name
            yield _Finding(f"GPU {index}", f"{gpu}, {name}, by the {backend} backend")
        except FusewrightError as problem:
            yield _Finding(f"GPU {index}", f"{gpu}. {problem.message}", True)
    try:
        cuda_runtime()
        yield _Finding("CUDA runtime", "found")
    except FusewrightError as problem:
        yield _Finding("CUDA runtime", problem.message, True)


def _toolchains() -> Iterator[_Finding]:
    for name, extra in (("cute", "cute"), ("cutlass_cpp", "cpp"), ("triton", "triton")):
        backend = find_backend(name)
        version = backend.toolchain() if isinstance(backend, NativeBackend) else _version(name)
        fix = f"its compiler. Install Fusewright with the extra `{extra}`."
        yield _Finding(f"{name} backend", version or fix, not version)
    for variable, usual, user in (("CC", "gcc", "cute"), ("CXX", "g++", "cutlass_cpp")):
        path = shutil.which(os.environ.get(variable) or usual)
        fix = f"the {user} backend links with it. Install it, or set {variable}."
        yield _Finding(usual, path or fix, not path)


def _cache() -> Iterator[_Finding]:
    try:
        root = cache.cache_folder()
    except FusewrightError as problem:
        yield _Finding("cache", problem.message, True)
        return
    nearest = next(folder for folder in (root, *root.parents) if os.path.exists(folder))
    with contextlib.suppress(FusewrightError):
        yield _Finding("cache", summary())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK, effective_ids=True):
        yield _Finding("cache", f"permission to write to {nearest}. Set FUSEWRIGHT_CACHE.", True)
    elif nearest == root and (danger := cache.exposure()):
        yield _Finding("cache", danger)


def doctor() -> int:
    """Print the findings. No machine needs everything, so a missing part is not a failure."""
    software = (
        f"{__version__}, on Python {platform.python_version()} and PyTorch {torch.__version__}"
    )
    for subject, text, missing in (
        _Finding("Fusewright", software),
        *_pytorch(),
        *_gpus(),
        *_toolchains(),
        *_cache(),
    ):
        print(f"{subject:20} missing: {text}" if missing else f"{subject:20} {text}")
    return 0
