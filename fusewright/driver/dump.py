"""FUSEWRIGHT_DUMP: a folder for each function, with its IR after each pass and its sources."""

from __future__ import annotations

import os
import re
from pathlib import Path

from fusewright.ir.errors import FusewrightError
from fusewright.ir.graph import Graph
from fusewright.ir.printer import format_graph
from fusewright.runtime.cache import digest


def dump_folder(graph: Graph) -> Path | None:
    """The folder for this graph, or None if no dump is wanted."""
    if not (root := os.environ.get("FUSEWRIGHT_DUMP")):
        return None
    name = re.sub(r"\W+", "_", graph.name).strip("_")
    return Path(root, f"{name}-{digest(format_graph(graph).encode())[:8]}")


def write_dump(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as problem:
        raise FusewrightError(
            f"Cannot write to {path.parent}: {problem.strerror}. "
            "Set FUSEWRIGHT_DUMP to a folder that you can write to."
        ) from problem
