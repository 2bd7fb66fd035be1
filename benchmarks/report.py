"""Results as Markdown. Run as a program, it rewrites the figures in docs/performance.md."""

from __future__ import annotations

import itertools
import json
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

VERSION = 1
OURS = "Fusewright"
RESULTS = Path(__file__).with_name("results")
PAGE = Path(__file__).parents[1] / "docs" / "performance.md"

_START, _END = "<!-- figures: python -m benchmarks.report -->\n", "<!-- end of figures -->\n"
_LATENCIES = {
    "uncached_first_call_s": "First call with an empty cache: imports the DSL, builds all variants",
    "cached_first_call_ms": "First call in a new process, from the cache",
    "new_row_count_ms": "First call with another row count",
    "warm_call_us": "Warm call",
    "torch_mm_warm_call_us": "Warm `torch.mm`, for comparison",
}


def _table(heading: Sequence[str], lines: Iterable[Sequence[str]]) -> Iterator[str]:
    for cells in (heading, ["---"] * len(heading), *lines):
        yield f"| {' | '.join(cells)} |"
    yield ""


def _cell(entry: Mapping[str, Any] | None) -> str:
    if entry is None:
        return "missing"
    low, high = entry["quartiles"]
    return f"{entry['us']:.1f} µs, **{entry['ratio']:.2f}** ({low:.2f} to {high:.2f})"


def _mean(entries: Sequence[Mapping[str, Any] | None]) -> str:
    ratios = [entry["ratio"] for entry in entries if entry]
    return f"**{statistics.geometric_mean(ratios):.2f}**" if len(ratios) == len(entries) else ""


def tables(results: Mapping[str, Any]) -> str:
    packages = ", ".join(f"{name} {v}" for name, v in results["packages"].items() if v)
    lines = [
        f"## {results['card']}",
        "",
        f"Commit {results['commit']}, {results['date']}; {packages}.",
        "",
    ]
    for row, grouped in itertools.groupby(results["workloads"], lambda workload: workload["row"]):
        workloads = list(grouped)
        peers = list(workloads[0]["peers"])
        body = [
            [w["label"], f"{w['us']:.1f} µs", *(_cell(w["peers"][p]) for p in peers)]
            for w in workloads
        ]
        means = ["geometric mean", "", *(_mean([w["peers"][p] for w in workloads]) for p in peers)]
        lines += _table([f"`{row}`", OURS, *peers], [*body, means][: len(body) + (len(body) > 1)])

    def latency(key: str) -> str:
        value, unit = results["latency"][key], key.rpartition("_")[2].replace("us", "µs")
        return "not measured" if value is None else f"{value:.1f} {unit}"

    lines += _table(
        ["Host time of GEMM + SwiGLU", ""],
        [[text, latency(key)] for key, text in _LATENCIES.items()],
    )
    return "\n".join(lines)


def current_page() -> str:
    before, _, rest = PAGE.read_text("utf-8").partition(_START)
    figures = "\n".join(
        tables(json.loads(path.read_bytes())) for path in sorted(RESULTS.glob("*.json"))
    )
    return f"{before}{_START}\n{figures}\n{_END}{rest.partition(_END)[2]}"


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
