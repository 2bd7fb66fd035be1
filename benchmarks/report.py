"""Results as JSON and Markdown. Run as a program, it rewrites the figures and charts in docs/."""

from __future__ import annotations

import itertools
import json
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks import scores
from benchmarks.chart import chart, loss_chart, models_chart, scatter

VERSION = 1
OURS = "Fusewright"
RESULTS = Path(__file__).with_name("results")
PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
_START, _END = "<!-- figures: python -m benchmarks.report -->\n", "<!-- end of figures -->\n"
_SCORE_HEADING = "Cases", "Peers", "Geometric mean", "Worst", f"Under {scores.BEHIND}"
_LATENCIES = {
    "uncached_first_call_s": "First call with an empty cache: imports the DSL, builds all variants",
    "cached_first_call_ms": "First call in a new process, from the cache",
    "new_row_count_ms": "First call with another row count",
    "warm_call_us": "Warm call",
    "torch_mm_warm_call_us": "Warm `torch.mm`, for comparison",
}


def as_json(results: Mapping[str, Any]) -> str:
    """Indented as far as the workloads, each of which has one line."""

    def text(value: Any, depth: int) -> str:
        if depth == 4 or not value or not isinstance(value, dict | list):
            return json.dumps(value)
        if isinstance(value, dict):
            ends, items = "{}", [f"{json.dumps(k)}: {text(v, depth + 1)}" for k, v in value.items()]
        else:
            ends, items = "[]", [text(item, depth + 1) for item in value]
        lines = ",\n".join(" " * (depth + 1) + item for item in items)
        return f"{ends[0]}\n{lines}\n{' ' * depth}{ends[1]}"

    return text(results, 0) + "\n"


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


def _row(name: str, measured: Mapping[str, Any]) -> Iterator[str]:
    workloads = measured["workloads"]
    peers = list(dict.fromkeys(peer for w in workloads for peer in w["peers"]))
    body = [
        [
            w["label"],
            f"{w['us']:.1f} µs" + (f", error {w['error']:.2e}" if name.startswith("block") else ""),
            *(_cell(w["peers"][p]) if p in w["peers"] else "" for p in peers),
        ]
        for w in workloads
    ]
    entries = ([w["peers"][p] for w in workloads if p in w["peers"]] for p in peers)
    means = ["geometric mean", "", *map(_mean, entries)]
    yield from _table([f"`{name}`", OURS, *peers], [*body, means] if len(body) > 1 else body)

    def latency(key: str) -> str:
        value, unit = measured["latency"][key], key.rpartition("_")[2].replace("us", "µs")
        return "not measured" if value is None else f"{value:.1f} {unit}"

    if "latency" in measured:
        lines = [[text, latency(key)] for key, text in _LATENCIES.items()]
        yield from _table(["Host time of GEMM + SwiGLU", ""], lines)


def _provenance(measured: Mapping[str, Any]) -> str:
    packages = ", ".join(f"{name} {version}" for name, version in measured["packages"].items())
    seed = f", from seed {measured['seed']}" if "seed" in measured else ""
    return f"At commit {measured['commit']} on {measured['date']}{seed}, with {packages}:"


def _score_cells(mean: float, worst: float, worst_case: str, share: float) -> list[str]:
    return [f"**{mean:.2f}**", f"**{worst:.2f}** at {worst_case}", f"{share:.0%}"]


def _score_line(name: str, cases: Sequence[scores.Measured]) -> list[str]:
    peers = "; ".join(sorted({peer for case in cases for peer in case["peers"]}))
    missing = sum(None in case["peers"].values() for case in cases)
    count = str(len(cases)) + (f", {missing} with a peer missing" if missing else "")
    if (score := scores.score(cases)) is None:
        return [name, count, peers, "missing", "", ""]
    return [name, count, peers, *_score_cells(*score)]


def _score_lines(row: str, cases: Sequence[scores.Measured]) -> Iterator[list[str]]:
    yield _score_line(f"`{row}`", cases)
    bare = [case for case in cases if not case.get("epilogue")]
    if 0 < len(bare) < len(cases):
        yield _score_line(f"`{row}`, bare", bare)
        yield _score_line(f"`{row}`, with an epilogue", [c for c in cases if c["epilogue"]])


def _programs(row: str, cases: Sequence[scores.Measured]) -> Iterator[str]:
    """The tables that only a row of programs has: by kind, and each of its other scores."""
    kinds: dict[str, list[scores.Measured]] = {}
    for case in (case for case in cases if "kind" in case):
        kinds.setdefault(case["kind"], []).append(case)
    if kinds:
        heading = [f"`{row}`, by kind", *_SCORE_HEADING]
        yield from _table(heading, itertools.starmap(_score_line, kinds.items()))
    if share := scores.share_of_copy(cases):
        heading = [f"`{row}`", "Geometric mean", "Worst", f"Under {scores.SLOW_SHARE}"]
        name = f"Share of a copy, over {scores.COPIED_FROM // 10**6} MB"
        yield from _table(heading, [[name, *_score_cells(*share)]])
    if memory := scores.memory(cases, OURS):
        heading = [f"`{row}`", "Geometric mean", "Worst", "Under 1"]
        yield from _table(heading, [["Inductor's peak memory over ours", *_score_cells(*memory)]])
    if prediction := scores.prediction(cases):
        heading = [f"`{row}`", "Geometric mean", "Farthest", f"Off by over {scores.NEAR} times"]
        yield from _table(heading, [["The model's time over ours", *_score_cells(*prediction)]])


def _by_run(rows: Mapping[str, Any]) -> Iterable[tuple[str, list[tuple[str, Any]]]]:
    """Each provenance once, with all the rows that have it."""
    runs: dict[str, list[tuple[str, Any]]] = {}
    for name, measured in rows.items():
        runs.setdefault(_provenance(measured), []).append((name, measured))
    return runs.items()


def _drawn(rows: Mapping[str, Any]) -> Iterator[str]:
    for source, group in _by_run(rows):
        cases = {name: measured["cases"] for name, measured in group}
        lines = (line for row in cases.items() for line in _score_lines(*row))
        yield from [source, "", *_table(["Drawn row", *_SCORE_HEADING], lines)]
        yield from (line for row in cases.items() for line in _programs(*row))


def _tuning(rows: Mapping[str, Any]) -> Iterator[str]:
    for source, group in _by_run(rows):
        lines = (
            [f"`{name}`", ", ".join(f"{gain:.2f}" for gain in measured["gains"].values())]
            for name, measured in group
        )
        yield from [source, "", *_table(["Tuning", "Untuned time over tuned, by shape"], lines)]


def tables(results: Mapping[str, Any]) -> str:
    lines = [f"## {results['card']}", "", *_drawn(results.get("drawn", {}))]
    for source, rows in _by_run(results["rows"]):
        lines += [source, "", *(line for row in rows for line in _row(*row))]
    return "\n".join([*lines, *_tuning(results.get("tuning", {}))])


def current_page() -> str:
    before, _, rest = PAGE.read_text("utf-8").partition(_START)
    figures = "\n".join(
        tables(json.loads(path.read_bytes())) for path in sorted(RESULTS.glob("*.json"))
    )
    return f"{before}{_START}\n{figures}\n{_END}{rest.partition(_END)[2]}"


def current_charts() -> dict[Path, str]:
    """Of the card with the most rows."""
    cards = (json.loads(path.read_bytes()) for path in sorted(RESULTS.glob("*.json")))
    results = max(cards, key=lambda results: len(results["rows"]))
    charts = {PAGE.with_name("speed.svg"): chart(results)}
    if "any-m" in results.get("drawn", {}):
        charts[PAGE.with_name("any-m.svg")] = scatter(results)
    if "models" in results.get("drawn", {}):
        charts[PAGE.with_name("models.svg")] = models_chart(results)
    for path in RESULTS.glob("losses/*.json"):
        charts[PAGE.with_name("losses.svg")] = loss_chart(json.loads(path.read_bytes()))
    return charts


if __name__ == "__main__":
    for path, text in {**current_charts(), PAGE: current_page()}.items():
        path.write_text(text, "utf-8")
