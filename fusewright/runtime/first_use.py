"""On a GPU that our kernels have never run on, each must pass its probe before it is used."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from fusewright.ir.errors import FusewrightError
from fusewright.ir.target import TARGETS
from fusewright.runtime import probe
from fusewright.runtime.cache import cache_folder, digest, make_folder
from fusewright.runtime.probe import Probe

_SWITCH = "FUSEWRIGHT_CHECK"
_PASSED = "passed"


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
        return str(json.loads(record.read_bytes())["verdict"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _remember(record: Path, verdict: str) -> None:
    """Where the cache is read-only, as it may be beside a bundle, each process checks again."""
    with contextlib.suppress(OSError):
        make_folder(record.parent)
        with tempfile.TemporaryDirectory(dir=record.parent) as scratch:
            Path(scratch, record.name).write_text(json.dumps({"verdict": verdict}))
            Path(scratch, record.name).replace(record)


def _verdict(function: Callable[..., object], problem: Probe, device: torch.device) -> str:
    memory = problem.memory(device)
    if device.type == "cuda":
        sm_count = torch.cuda.get_device_properties(device).multi_processor_count
        function(*problem.bound(memory), sm_count, torch.cuda.current_stream(device).cuda_stream)
    else:
        function(*problem.bound(memory), 1, 0)
    mismatch = problem.mismatch(memory)
    return f"{problem.kernel}: {mismatch}" if mismatch else _PASSED


def _check(
    code: bytes, function: Callable[..., object], problem: Callable[[], Probe], device: torch.device
) -> None:
    """Raise unless the kernel that `code` identifies is right on this kind of device."""
    on_gpu = device.type == "cuda"
    card = torch.cuda.get_device_name(device) if on_gpu else "the CPU"
    key = digest(f"{probe.VERSION}\n{card}\n".encode() + code)[:32]
    record = cache_folder() / "checks" / f"{key}.json"
    if (verdict := _recall(record)) is None:
        with torch.cuda.device(device) if on_gpu else contextlib.nullcontext():
            if on_gpu and torch.cuda.is_current_stream_capturing():
                raise FusewrightError(
                    f"A kernel has not been checked on {card} yet, and cannot be during CUDA graph "
                    "capture. Warm up: call the function once before capturing."
                )
            verdict = _verdict(function, problem(), device)
        _remember(record, verdict)
    if verdict != _PASSED:
        raise FusewrightError(
            f"A kernel disagrees with the reference on {card}, so it was not used. In {verdict}. "
            f"Please report this. To check again, delete {record}; to use the kernel anyway, set "
            f"{_SWITCH}=0."
        )


class Checks:
    """Those of one function. All variants are checked together, since it may be captured next."""

    def __init__(
        self, target: str, libraries: Mapping[str, Path], probes: Mapping[str, Callable[[], Probe]]
    ) -> None:
        self._target, self._libraries, self._probes = target, libraries, probes
        self._passed: set[torch.device] = set()

    def require(self, functions: Mapping[str, Callable[..., object]], device: torch.device) -> None:
        if device in self._passed or not _is_wanted(self._target):
            return
        for name, problem in self._probes.items():
            # A kernel that has no library is named by its source.
            code = self._libraries[name].read_bytes() if name in self._libraries else name.encode()
            _check(code, functions[name], problem, device)
        self._passed.add(device)

    def to_store(self) -> dict[str, Probe]:
        """For a bundle, whose user decides whether to run them."""
        needed = _is_unproven(self._target) or _is_wanted(self._target)
        return {name: problem() for name, problem in self._probes.items() if needed}
