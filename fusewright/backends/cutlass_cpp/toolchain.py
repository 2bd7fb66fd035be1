"""An emitted `.cu` to a shared library, by nvcc. Its PTX and nvcc's report stay beside it."""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE, STDOUT

from fusewright.ir.errors import FusewrightError
from fusewright.ir.target import Target

_HEADERS = Path(__file__).with_name("include")
_INSTALL = "Install Fusewright with its `cpp` extra, as with `pip install '.[cpp]'` in its folder"
_CUDA_MAJOR = "13"
"""Libraries use the CUDA runtime that PyTorch has loaded, so nvcc must be of the same release."""
_LONGEST_LINE = 400
_DEVICE_FLAGS = (
    "-std=c++17",
    "-O3",
    "-DNDEBUG",
    "-cubin",
    "--expt-relaxed-constexpr",
    "-Xptxas=-v",
)
_HOST_FLAGS = (
    *("-std=c++17", "-O1", "-x=c++", "-shared", "-cudart=none", "-cudadevrt=none"),
    # Every kernel's types have the same names, so they must not meet in one process.
    "-Xcompiler=-fPIC,-fvisibility=hidden",
)


@dataclass(frozen=True)
class _Part:
    path: Path
    version: str


def _in_wheel(distribution: str, path: str) -> _Part | None:
    try:
        found = importlib.metadata.distribution(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
    return _Part(Path(str(found.locate_file(path))), found.version)


def _compilers() -> Iterator[str | Path]:
    if home := os.environ.get("CUDA_HOME"):
        yield Path(home, "bin", "nvcc")
    yield "nvcc"
    if wheel := _in_wheel("nvidia-cuda-nvcc", f"nvidia/cu{_CUDA_MAJOR}/bin/nvcc"):
        yield wheel.path


@functools.cache
def _nvcc() -> _Part | None:
    for path in filter(None, map(shutil.which, _compilers())):
        banner = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
        if release := re.search(rf"\bV({_CUDA_MAJOR}\.[\d.]+)", banner):
            return _Part(Path(path).absolute(), release[1])
    return None


@functools.cache
def _cutlass() -> _Part | None:
    return _in_wheel("nvidia-cutlass", "cutlass_library/source/include")


def _device_flags(target: Target) -> list[str]:
    code = f"-gencode=arch={target.arch.replace('sm', 'compute')},code={target.arch}"
    return [*_DEVICE_FLAGS, code]


@functools.cache
def _skeletons() -> str:
    texts = (file.read_text("utf-8") for file in sorted(_HEADERS.rglob("*.cuh")))
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()


def fingerprint(target: Target) -> str:
    return " ".join([_skeletons(), *_device_flags(target), *_HOST_FLAGS, platform.machine()])


def version() -> str | None:
    nvcc, cutlass = _nvcc(), _cutlass()
    return f"nvcc {nvcc.version}, CUTLASS {cutlass.version}" if nvcc and cutlass else None


def _first_error(output: str) -> str:
    """The first error, with the lines that quote its source."""
    found = re.search(r"^.*\b(error|fatal)\b.*(\n .*){0,2}", output, re.MULTILINE)
    lines = (found[0] if found else output.strip()).splitlines()
    return "\n".join(line[:_LONGEST_LINE] for line in lines)


def build(source: Path, library: Path, target: Target) -> None:
    nvcc, cutlass = _nvcc(), _cutlass()
    if nvcc is None or cutlass is None:
        missing = "CUTLASS's headers" if nvcc else f"an nvcc of CUDA {_CUDA_MAJOR}"
        raise FusewrightError(
            f"This kernel is not built yet, and that needs {missing}. {_INSTALL}, or build a "
            "bundle on another machine and open it with `fw.load`."
        )
    if (host := shutil.which(os.environ.get("CXX") or "g++")) is None:
        raise FusewrightError("nvcc needs a C++ compiler. Install g++, or set CXX to one.")
    ffi = _in_wheel("apache-tvm-ffi", "tvm_ffi/include")
    assert ffi is not None
    scratch, report = library.parent, source.with_suffix(".log")
    common: list[str | Path] = [nvcc.path, source, "-ccbin", Path(host).absolute(), "-I", _HEADERS]
    common += ["-isystem", cutlass.path, "-isystem", ffi.path]
    log = ""
    for step in (
        [*_device_flags(target), "--keep", "-o", "kernel.cubin"],
        [*_HOST_FLAGS, "-o", library.name],
    ):
        done = subprocess.run(
            [*common, *step], cwd=scratch, stdout=PIPE, stderr=STDOUT, errors="replace"
        )
        report.write_text(log := log + done.stdout, encoding="utf-8")
        if done.returncode:
            raise FusewrightError(
                f"nvcc cannot build a kernel for {target.name}:\n{_first_error(done.stdout)}\n"
                f"The source is {source}, and all of nvcc's output is in {report}."
            )
    shutil.move(scratch / f"{source.stem}.ptx", source.with_suffix(".ptx"))
