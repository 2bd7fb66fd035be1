"""Holding a fused function to eager PyTorch in the same types, side effects included."""

import torch

import fusewright as fw
from fusewright.conformance.case import poisoned
from fusewright.driver.simulated import Simulated


def whole(*shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(len(shape))
    return torch.randint(-4, 5, shape, generator=generator).to(dtype)


def function(body, parameters="x"):
    scope = {"torch": torch, "fw": fw}
    exec(f"def fn({parameters}):\n    {body}", scope)
    return scope["fn"]


def assert_like_eager(fn, calls, eager=None):
    """One fused function takes every call. Each of `calls` makes its arguments afresh."""

    def outcome(op, args):
        results = op(*args)
        results = results if isinstance(results, tuple) else (results,)
        return [t.double().tolist() for t in (*results, *args) if torch.is_tensor(t)]

    fused = fw.fuse(fn)
    for make in calls:
        expected = outcome(eager or fn, make())
        assert outcome(fused, make()) == expected
        with poisoned():
            assert outcome(Simulated(fused.lower(*make())), make()) == expected
    return fused
