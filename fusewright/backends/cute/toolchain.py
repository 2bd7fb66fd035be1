"""An emitted module to a shared library: the CuTe DSL makes an object, and `cc` links it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.util
import inspect
import os
import platform
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from fusewright.ir.errors import FusewrightError
from fusewright.ir.target import Target

_DISTRIBUTION = "nvidia-cutlass-dsl"
_INSTALL = "Install Fusewright with its `cute` extra, as with `pip install '.[cute]'` in its folder"
_PACKAGE = Path(__file__).parents[2]
_NO_SPILLS, _RESIDENT = "--warn-on-spills --warning-as-error", "--minnctapersm="
"""A kernel that spills to fit several CTAs on an SM is built again for one."""
_IMPORTED_BY_DEVICE_CODE = (
    "ir/dtypes.py",
    "backends/hardware.py",
    "backends/row_schedule.py",
    "backends/cute/attention/schedule.py",
    "backends/cute/conventions.py",
    "backends/cute/gemm/schedule.py",
)
_USED_BY_BUILDS = (
    "cutlass.cute",
    "tvm_ffi",
    "cutlass.cutlass_dsl.tvm_ffi_provider",
    "cutlass.cute._tvm_ffi_args_spec_converter",
)
_UNUSED_BY_BUILDS = "torch", "numpy", "ml_dtypes"
"""TVM FFI imports these if it can, which takes seconds."""
_DSL_LOCK = threading.Lock()


def _options(target: Target) -> str:
    return f"--enable-tvm-ffi --gpu-arch {target.arch} --divmod-semantics=python"


def _device_files() -> list[Path]:
    return sorted(Path(__file__).parent.glob("**/device/*.py"))


@functools.cache
def _skeletons() -> str:
    """A hash of everything that an emitted module imports from us."""
    files = [*_device_files(), *(_PACKAGE / name for name in _IMPORTED_BY_DEVICE_CODE)]
    return hashlib.sha256("\0".join(file.read_text("utf-8") for file in files).encode()).hexdigest()


def fingerprint(target: Target) -> str:
    return f"{_skeletons()} {_options(target)} {_NO_SPILLS} {_RESIDENT} {platform.machine()}"


@functools.cache
def version() -> str | None:
    try:
        return importlib.metadata.version(_DISTRIBUTION)
    except importlib.metadata.PackageNotFoundError:
        return None


def preload(folder: Path, cores: int) -> None:
    """In a build server, import all that a build will, so that no worker has to."""
    from fusewright.backends.cute import bytecode

    _skeletons()
    # Unless it is told an architecture, the DSL starts the CUDA driver to ask for one. This is what
    # it assumes without a GPU, and each build names its own.
    os.environ["CUTE_DSL_ARCH"] = "sm_100a"
    bytecode.provide("cutlass", folder / "bytecode", cores)
    for name in _UNUSED_BY_BUILDS:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    try:
        for name in _USED_BY_BUILDS:
            importlib.import_module(name)
    finally:
        for name in _UNUSED_BY_BUILDS:
            if sys.modules[name] is None:
                del sys.modules[name]
    for file in _device_files():
        parts = file.relative_to(_PACKAGE.parent).with_suffix("").parts
        importlib.import_module(".".join(parts).removesuffix(".__init__"))


def _compile(source: Path, target: Target, output: Path) -> Path:
    """Write the object file, and return the DSL's static runtime, which it needs."""
    try:
        import cutlass
        import cutlass.cute as cute
        from cutlass.base_dsl.compiler import CompilerDiagnosticError
    except ImportError as problem:
        raise FusewrightError(
            f"This kernel is not built yet, and the CuTe DSL cannot be imported ({problem}). "
            f"{_INSTALL}, or build a bundle on another machine and open it with `fw.load`."
        ) from None

    spec = importlib.util.spec_from_file_location("fusewright_kernel", source)
    assert spec is not None and spec.loader is not None
    module: Any = importlib.util.module_from_spec(spec)
    exec(compile(source.read_text("utf-8"), source, "exec", dont_inherit=True), module.__dict__)
    *numbers, _ = inspect.signature(module.launch).parameters.values()
    examples = [parameter.annotation(0) for parameter in numbers]

    def with_ptxas(flags: str) -> Any:
        options = f"{_options(target)} --ptxas-options '{flags}'"
        stream = cute.runtime.make_fake_stream()
        # A JIT engine would load the DSL's runtime into this process, and we only export.
        return cute.compile(module.launch, *examples, stream, options=options, no_jit_engine=True)

    compiled, ctas = None, module.RESIDENT_CTAS
    if ctas != 1:
        with contextlib.suppress(CompilerDiagnosticError):
            compiled = with_ptxas(f"{_NO_SPILLS} {_RESIDENT}{ctas}" if ctas else _NO_SPILLS)
    if compiled is None:
        compiled = with_ptxas(f"{_RESIDENT}1")
    # The host code must run on other CPUs than the one that builds it.
    portable = "x86-64" if platform.machine() == "x86_64" else "generic"
    compiled.export_to_c(str(output), function_name="launch", host_cpu=portable)
    return Path(cutlass.__file__).parents[2] / "cu13" / "lib" / "libcuda_dialect_runtime_static.a"


def build(source: Path, library: Path, target: Target) -> None:
    linker = shutil.which(os.environ.get("CC") or "gcc") or shutil.which("cc")
    objects = library.with_suffix(".o")
    with _DSL_LOCK:
        runtime = _compile(source, target, objects)
    if not runtime.exists():
        raise FusewrightError(f"The CuTe DSL was installed without CUDA 13 support. {_INSTALL}.")
    if linker is None:
        raise FusewrightError("Linking a kernel needs a C compiler. Install gcc, or set CC to one.")
    done = subprocess.run(
        [linker, "-shared", "-o", library, objects, runtime], capture_output=True, text=True
    )
    if done.returncode:
        raise FusewrightError(f"{linker} cannot link a kernel. Check that it works.\n{done.stderr}")
