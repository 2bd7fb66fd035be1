"""The barriers and fences of each SM100 mainloop order every access, and each is needed."""

import functools
import inspect
import re
from dataclasses import replace

import pytest
from sm100_protocol import Machine, Violation, trace
from sm100_twin.cases import CASES
from support import bf16

from fusewright.driver.fused import Fused, Options

MAINLOOPS = {
    "tma": "cooperative-128x64-cluster-1x1",
    "tma-two-blocks": "swiglu-concatenated-k-major-cooperative",
    "cp-async": "unaligned-4-bytes",
    "cp-async-for-b": "unaligned-n-major-4-bytes",
    "groupwise": "groupwise-256x128",
    "groupwise-two-blocks": "groupwise-128x256",
    "groupwise-cp-async": "unaligned-groupwise-300",
    "block-scaled": "block-scaled-mxfp8-256-by-1",
    "block-scaled-two-blocks": "block-scaled-mxfp4-192-by-2",
    "swapped": "decode-128x128-split-3",
    "swapped-groupwise": "decode-groupwise",
    "swapped-block-scaled": "block-scaled-nvfp4-swapped-256",
}


@functools.cache
def traced(mainloop):
    """With two stages and several tiles, so that both pipelines go round more than once."""
    lowered = CASES[MAINLOOPS[mainloop]].lower("sm100")
    kernel = lowered._program.kernels[0]
    variant = kernel.variants[-1]
    if variant.schedule.swap_ab:
        kernel = replace(kernel, unpadded=(1, 1))
    else:
        variant = replace(variant, schedule=replace(variant.schedule, stages=2))
    source, module = lowered._source(kernel, variant), {}
    exec(source, module)
    names = inspect.signature(module["describe"]).parameters
    symbols = kernel.signature.symbols
    return trace(module["describe"](*(600 if name in symbols else 0 for name in names)))


def without(traces, warp, unwanted):
    """As if a line of the skeleton were missing, in one warp."""
    kept = [event for event in traces[warp] if not unwanted(event)]
    assert len(kept) < len(traces[warp])
    return {**traces, warp: kept}


def warp_that(traces, kind):
    return next(warp for warp, events in traces.items() if any(e[0] == kind for e in events))


@pytest.mark.parametrize("mainloop", MAINLOOPS)
def test_every_access_is_ordered(mainloop):
    traces = traced(mainloop)
    assert warp_that(traces, "multiply") != warp_that(traces, "load")
    for order in (list, reversed):
        Machine(dict(order(traces.items()))).check()


@pytest.mark.parametrize("mainloop", [name for name in MAINLOOPS if "swapped" not in name])
def test_a_missing_wait_is_found(mainloop):
    """On any one barrier, by the producer, an issuer or a warp of the epilogue."""
    traces = traced(mainloop)
    waits = {(warp, e[1]) for warp, events in traces.items() for e in events if e[0] == "wait"}
    waits = [(warp, barrier) for warp, barrier in waits if warp[1] not in range(1, 8)]
    assert len(waits) >= 7
    for warp, barrier in waits:
        # A promoting warp's second wait is implied by its first: the MMA has read that stage.
        implied = "groupwise" in mainloop and warp[1] == 0 and barrier in stages(traces, warp[0])
        if not implied:
            with pytest.raises(Violation):
                Machine(without(traces, warp, lambda e, b=barrier: e[:2] == ("wait", b))).check()


def stages(traces, block):
    return {event[1] for event in traces[block, 8] if event[0] == "arrive"}


@pytest.mark.parametrize("mainloop", ["cp-async", "block-scaled-two-blocks"])
@pytest.mark.parametrize(
    ("role", "missing"),
    [
        ("load", "await_loads"),
        ("load", "fence_before"),
        ("load", "fence_after"),
        ("multiply", "fence_after"),
        ("multiply", "fence_proxy"),
        ("write", "include_copies"),
    ],
)
def test_a_missing_fence_is_found(mainloop, role, missing):
    traces = traced(mainloop)
    with pytest.raises(Violation, match="race"):
        Machine(without(traces, warp_that(traces, role), lambda e: e[0] == missing)).check()


def test_the_issuing_warp_outlives_its_commits():
    traces = traced("tma")
    events = traces[warp_that(traces, "multiply")]
    last_commit = max(n for n, event in enumerate(events) if event[0] == "commit")
    assert any(event[0] == "wait" for event in events[last_commit:])


def test_a_missing_producer_tail_is_found():
    traces = traced("tma")
    producer = warp_that(traces, "bulk")
    with pytest.raises(Violation, match="may end before"):
        Machine({**traces, producer: traces[producer][:-2]}).check()


@pytest.mark.exhaustive
@pytest.mark.parametrize(("depth", "threaded"), [(128, ""), (124, "b")], ids=["tma", "cp-async"])
def test_sentryward_agrees(tmp_path, depth, threaded):
    """On the compiled PTX: four tiles of two steps, through two stages."""
    from sm100_protocol.sentry import Checked

    pinned = {"tile": (128, 64), "cluster": (1, 1), "threaded": threaded}
    fused = Fused(lambda x, w: (x @ w.T).to(x.dtype), Options(pinned=pinned))
    lowered = fused.lower(bf16(7, depth), bf16(128, depth), target="sm100")
    (kernel,) = lowered._program.kernels
    variant = kernel.variants[-1]
    variant = replace(variant, schedule=replace(variant.schedule, stages=2))
    checked = Checked(lowered, kernel, variant, tmp_path)
    found = checked.verdict(checked.ptx)
    assert found["result"] == "race_free", found["diagnostics"][:2]

    # The epilogue's wait for its accumulator is the last before its first load.
    head, load, tail = checked.ptx.partition("tcgen05.ld")
    *_, wait = re.finditer(r"mbarrier\.try_wait\S*\s+(\S+),[^;]*;", head)
    planted = f"{head[: wait.start()]}setp.eq.b32 {wait[1]}, 0, 0;{head[wait.end() :]}{load}{tail}"
    assert checked.verdict(planted)["checks"]["synchronization"] == "failed"
