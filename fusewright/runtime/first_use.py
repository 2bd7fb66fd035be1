"""On a GPU that our kernels have never run on, each must pass its self-test before it is used."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec
import torch

from fusewright.ir.errors import FusewrightError
from fusewright.ir.target import TARGETS
from fusewright.runtime import self_test
from fusewright.runtime.cache import cache_folder, digest, replace_file
from fusewright.runtime.self_test import SelfTest

_SWITCH = "FUSEWRIGHT_CHECK"
_PASSED = "passed"


class _Outcome(msgspec.Struct):
    verdict: str
    """`_PASSED`, or what was wrong."""


def folder() -> Path:
    """Where the cache keeps the verdicts."""
    return cache_folder() / "checks"


def _is_unproven(target: str) -> bool:
    return target not in TARGETS or not TARGETS[target].proven


def _is_wanted(target: str) -> bool:
    choice = os.environ.get(_SWITCH, "")
    if choice not in ("", "0", "1"):
        raise FusewrightError(
            f"{_SWITCH} is {choice!r}. Set it to 0 to check no kernel at its first use, or to 1 "
            "to check them on every GPU."
        )
    return choice == "1" if choice else _is_unproven(target)


def _recall(record: Path) -> str | None:
    try:
        return msgspec.json.decode(record.read_bytes(), type=_Outcome).verdict
    except (OSError, ValueError):
        return None


def _remember(record: Path, verdict: str) -> None:
    """Store the verdict if we can. With a read-only cache, each process runs the test again."""
    with contextlib.suppress(OSError):
        replace_file(record, msgspec.json.encode(_Outcome(verdict)))


def _verdict(function: Callable[..., object], test: SelfTest, device: torch.device) -> str:
    if not test.regions:
        return _PASSED
    memory = test.memory(device)
    if device.type == "cuda":
        sm_count = torch.cuda.get_device_properties(device).multi_processor_count
        function(*test.bound(memory), sm_count, torch.cuda.current_stream(device).cuda_stream)
    else:
        function(*test.bound(memory), 1, 0)
    mismatch = test.mismatch(memory)
    return f"{test.kernel}: {mismatch}" if mismatch else _PASSED


def _check(
    code: bytes, function: Callable[..., object], make: Callable[[], SelfTest], device: torch.device
) -> None:
    """Raise unless the kernel that `code` identifies is right on this kind of device."""
    on_gpu = device.type == "cuda"
    name = torch.cuda.get_device_name(device) if on_gpu else "the CPU"
    key = digest(f"{self_test.VERSION}\n{name}\n".encode() + code)[:32]
    record = folder() / f"{key}.json"
    if (verdict := _recall(record)) is None:
        with torch.cuda.device(device) if on_gpu else contextlib.nullcontext():
            if on_gpu and torch.cuda.is_current_stream_capturing():
                raise FusewrightError(
                    f"A kernel has not been checked on {name} yet, and cannot be during CUDA graph "
                    "capture. Warm up: call the function once before capturing."
                )
            verdict = _verdict(function, make(), device)
        _remember(record, verdict)
    if verdict != _PASSED:
        raise FusewrightError(
            f"A kernel disagrees with the reference on {name}, so it was not used. In {verdict}. "
            f"Please report this. To check again, delete {record}; to use the kernel anyway, set "
            f"{_SWITCH}=0."
        )


class SelfTests:
    """The self-tests of one function's kernels."""

    def __init__(
        self,
        target: str,
        libraries: Mapping[str, Path],
        makers: Mapping[str, Callable[[], SelfTest]],
    ) -> None:
        self._target, self._libraries, self._makers = target, libraries, makers
        self._passed: set[torch.device] = set()

    def require(self, functions: Mapping[str, Callable[..., object]], device: torch.device) -> None:
        """Test every variant at once, since the next call may be captured in a CUDA graph."""
        if device in self._passed or not _is_wanted(self._target):
            return
        for name, make in self._makers.items():
            # A kernel that has no library is named by its source.
            code = self._libraries[name].read_bytes() if name in self._libraries else name.encode()
            _check(code, functions[name], make, device)
        self._passed.add(device)

    def to_store(self) -> dict[str, SelfTest]:
        """The self-tests that a bundle carries. Whoever loads it decides whether they run."""
        needed = _is_unproven(self._target) or _is_wanted(self._target)
        return {name: make() for name, make in self._makers.items() if needed}
