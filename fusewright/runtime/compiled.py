"""A function whose kernels are all built."""

from __future__ import annotations

import os
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fusewright.ir.backend import Function
from fusewright.ir.errors import FusewrightError
from fusewright.runtime import bundle, first_use
from fusewright.runtime.call import Call
from fusewright.runtime.dispatch import Dispatcher, Runner
from fusewright.runtime.guards import require_match
from fusewright.runtime.launcher import bind
from fusewright.runtime.loader import load_function, target_name
from fusewright.runtime.op_registry import OpMetadata
from fusewright.runtime.plan import Plan
from fusewright.runtime.self_test import SelfTest


class Compiled(Dispatcher):
    """Users call this like the function, on CUDA tensors. It never compiles anything."""

    def __init__(
        self,
        plan: Plan,
        libraries: Mapping[str, Path],
        self_tests: Mapping[str, Callable[[], SelfTest]] | None = None,
    ) -> None:
        super().__init__()
        self._plan = plan
        self._libraries = libraries
        self._self_tests = first_use.SelfTests(plan.target, libraries, self_tests or {})

    def __repr__(self) -> str:
        return f"<{self._plan.interface.name}, compiled for {self._plan.target}>"

    def __copy__(self) -> Compiled:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Compiled:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the files of the bundle, so that the pickle opens on another machine."""
        with tempfile.TemporaryDirectory() as folder:
            self.save(folder)
            return _unpickled, ({path.name: path.read_bytes() for path in Path(folder).iterdir()},)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a bundle: a folder that `fusewright.load` opens without any compiler."""
        bundle.write(Path(path), self._plan, self._libraries, self._self_tests.to_store())

    def _op_metadata(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> OpMetadata:
        plan = self._plan
        return OpMetadata(
            plan.interface, plan.results, repr((plan.launches, plan.interface.arguments))
        )

    def _prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Runner:
        interface = self._plan.interface
        call = Call(interface.name, interface.signature, args, kwargs)
        symbols = require_match(call, interface)
        functions = self._functions(call.device())
        call.require_memory()
        self._self_tests.require(functions, call.device())
        return bind(self._plan, functions, call, symbols)

    def _check_gpu(self, device: torch.device) -> None:
        interface, target = self._plan.interface, self._plan.target
        if device.type != "cuda":
            raise FusewrightError(
                f"`{interface.name}` was compiled for {target}, and the tensors are on {device}. "
                "Move them to the GPU, with `.cuda()`."
            )
        if (actual := target_name(device)) != target:
            raise FusewrightError(
                f"`{interface.name}` was compiled for {target}, and {device} is {actual}. "
                f"Compile it with target={actual!r}."
            )

    def _functions(self, device: torch.device) -> Mapping[str, Function]:
        self._check_gpu(device)
        return {name: load_function(path) for name, path in self._libraries.items()}


class InProcess(Compiled):
    """A function whose kernels a JIT backend made in this process, so that it has no libraries."""

    def __init__(
        self,
        plan: Plan,
        functions: Mapping[str, Function],
        self_tests: Mapping[str, Callable[[], SelfTest]],
        backend: str,
        device: str,
    ) -> None:
        super().__init__(plan, {}, self_tests)
        self._loaded, self._backend, self._device = functions, backend, device

    def save(self, path: str | os.PathLike[str]) -> None:
        raise FusewrightError(
            f"The {self._backend} backend cannot save bundles, since its kernels need their "
            "compiler to run. Ship the function itself, or use a native backend and its target."
        )

    def _functions(self, device: torch.device) -> Mapping[str, Function]:
        if self._device == "cuda":
            self._check_gpu(device)
        elif device.type != self._device:
            raise FusewrightError(
                f"The {self._backend} backend is set to run on {self._device}, and the tensors are "
                f"on {device}. Move them there."
            )
        return self._loaded


def load(path: str | os.PathLike[str]) -> Compiled:
    """Open a bundle. Calling it runs its native code, so load only bundles that you trust."""
    return Compiled(*bundle.read(Path(path)))


def _unpickled(files: Mapping[str, bytes]) -> Compiled:
    """Stored pickles name this function, so it must keep its name and its module."""
    folder = tempfile.TemporaryDirectory(prefix="fusewright-")
    for name, data in files.items():
        Path(folder.name, name).write_bytes(data)
    compiled = load(folder.name)
    weakref.finalize(compiled, folder.cleanup)
    return compiled
