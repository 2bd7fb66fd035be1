"""Backends that are written to the first protocol keep working.

The one in `fixtures/released_backend` is a frozen copy of that release's example. Never edit it.
"""

import pytest
from support import ROOT, bf16, swiglu
from test_backends import register  # noqa: F401

import fusewright as fw
from fusewright.backends.body import Scope, op_table
from fusewright.conformance.cases import CASES
from fusewright.conformance.suite import Job, run_case, run_suite
from fusewright.ir.program import AT, GemmSchedule, Packing, Variant, access_of, in_role


@pytest.fixture
def tiny(register, monkeypatch):  # noqa: F811
    monkeypatch.syspath_prepend(ROOT / "tests" / "fixtures" / "released_backend")
    register("tiny", "released_tiny_backend:TinyBackend")
    return register


@pytest.mark.parametrize(
    "name", ["gather", "qkv-pairs", "decode-groupwise-with-everything", "primitive-gather"]
)
def test_the_released_example_passes_conformance(name, tiny):
    assert run_case(CASES[name], Job("sm90", "tiny")) == "passed on the CPU"


def test_what_it_declines_is_not_fused(tiny):
    fused = fw.fuse(lambda x, w: fw.quantize(x @ w.T, fw.MXFP8), backend="tiny")
    assert "keeps blocks out of its GEMMs" in fused.lower(bf16(4, 64), bf16(64, 64)).explain()


class Text(Scope):
    expressions = op_table("")

    def constant(self, node):
        return repr(node.attrs["value"])

    def cast(self, node, operand):
        return f"{node.dtype}({operand})"


class Describing:
    """It emits what the page on backends says that it is given."""

    name, source_suffix = "describing", ".txt"

    def serves(self, target):
        return True

    def declines(self, kernel):
        return None

    def constants(self, kernel, target):
        return {"edges": len(kernel.edges)}

    def candidates(self, kernel, target):
        if kernel.skeleton == "row":
            from released_tiny_backend import TinyBackend

            return TinyBackend().candidates(kernel, target)
        packings = [
            Packing((kernel.depth, kernel.operands[edge])) if edge in kernel.operands else None
            for edge in kernel.edges
        ]
        return [Variant(GemmSchedule((64, 64), (1, 1), False, 2, 1, 32, 0), tuple(packings))]

    def emit(self, kernel, variant, target):
        def leaf(node, scope):
            if node.op == "dot":
                return f"sums{kernel.find('dot').index(node)}"
            return access_of(node).buffer.name if node.op == "load" else None

        scope = Text(leaf)
        results = [scope.value(store.operands[0]) for store in kernel.stores]
        edges = [
            f"{access_of(edge).buffer.name}: {[axis.name for axis in kernel.strided(edge)]}"
            + (" copied" if packing and packing.copy else "")
            + (" indirect" if access_of(edge).among([AT]) else "")
            for edge, packing in zip(kernel.edges, variant.packings, strict=True)
        ]
        roles = [role for dot in kernel.find("dot") for role in "ab" if in_role(dot, role)]
        return "\n".join([*edges, *scope.lines, f"{results} {kernel.symbols} {roles}"])


def described(fn, *args):
    return fw.fuse(fn, backend="describing").lower(*args).kernels[0].source.splitlines()


def test_an_emitter_walks_the_untyped_body(tiny):
    tiny("describing", f"{__name__}:Describing")
    lines = described(lambda x, w: (x @ w.T * 2).to(x.dtype), bf16(4, 64), bf16(32, 64))
    assert lines == [
        "x: ['m', 'k'] copied",
        "w: ['n', 'k'] copied",
        "out.0: ['m', 'n']",
        "v0 = sums0 * 2.0",
        "v1 = bf16(v0)",
        "['v1'] ['S0'] []",
    ]
    assert "sums1" in "".join(described(swiglu, bf16(4, 64), bf16(32, 64)))


def test_scales_have_their_roles_and_axes(tiny):
    tiny("describing", f"{__name__}:Describing")
    x, w = fw.quantize(bf16(4, 256), fw.FP8_1x128), fw.quantize(bf16(256, 256), fw.FP8_128x128)
    lines = described(lambda x, w: x @ w.T, x, w)
    assert all(line.endswith("['at', 'depth_at'] indirect") for line in lines[2:4])
    assert lines[-1].endswith("['a', 'b']")


def test_it_is_never_given_an_op_that_it_does_not_declare(tiny):
    with pytest.raises(fw.FusewrightError, match=r"does not list `sin`(.|\n)*x\.sin\(\)"):
        fw.fuse(lambda x: x.sin(), backend="tiny").lower(bf16(4, 8))
    ((_, outcome, _),) = run_suite(["primitive-pow"], Job("sm90", "tiny"), 0, 60)
    assert outcome.startswith("skipped")
