"""The progress bar of a long build."""

from __future__ import annotations

import threading
from typing import Any

from tqdm import tqdm

PATIENCE = 5.0
"""Seconds that a build may take in silence."""


class Progress(tqdm):  # type: ignore[type-arg]
    """Leaves the process as it was: tqdm's own lock would fix `multiprocessing`'s start method."""

    monitor_interval = 0
    _lock = threading.RLock()

    def __init__(self, name: str, total: int, patience: float, **options: Any) -> None:
        super().__init__(
            desc=f"building {name}",
            total=total,
            unit="kernel",
            delay=patience,
            miniters=0,
            mininterval=1,
            smoothing=0,
            **options,
        )
