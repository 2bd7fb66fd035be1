"""The progress bar of a long build, or of tuning."""

from __future__ import annotations

import threading
from typing import Any

from tqdm import tqdm

PATIENCE = 5.0
"""Seconds that a build may take in silence."""


class Progress(tqdm):  # type: ignore[type-arg]
    """A tqdm with a lock of threads, since its own would fix `multiprocessing`'s start method."""

    monitor_interval = 0
    _lock = threading.RLock()

    def __init__(self, title: str, total: int, patience: float, **options: Any) -> None:
        super().__init__(
            desc=title,
            total=total,
            unit="kernel",
            delay=patience,
            miniters=0,
            mininterval=1,
            smoothing=0,
            **options,
        )
