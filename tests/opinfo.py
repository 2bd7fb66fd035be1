"""PyTorch's own samples of its operators, run inside `fw.fuse` against PyTorch in float64.

As a script, this writes the list of operators in the manual again.
"""

import functools
import re
import textwrap
import warnings

import torch
from support import ROOT
from torch.utils import _pytree as pytree

import fusewright as fw

PAGE = ROOT / "docs" / "operators.md"
TYPES = torch.float32, torch.bfloat16, torch.int64, torch.bool
UNCLAIMED = r"^(_|torch\.|masked\.|signal\.|jiterator|broadcast_shapes)|pool|multi_head"
"""Private names, functions that take no tensors, pooling, which has thousands of samples, and a
whole attention layer, whose samples are too ill-conditioned for 16 bits."""
DIFFERENCES = {
    **dict.fromkeys(("byte", "char", "short"), TYPES[:2]),
    "topk": TYPES[1:],
}
"""The types in which the manual names a difference: casts round, and ties go to the first."""

ARITHMETIC_ERROR = {"rtol": 1e-4, "atol": 1e-5}
ROUNDING_ERROR = {"rtol": 2**-6, "atol": 2**-6}
"""`atol` is relative to the largest finite result, or to 1."""


@functools.cache
def operators():
    """The samples' descriptions, under the name of their function."""
    from torch.testing._internal.common_methods_invocations import op_db

    found = {}
    for op in op_db:
        if not re.search(UNCLAIMED, op.name):
            found.setdefault(op.name, []).append(op)
    return found


def _widened(value):
    if torch.is_tensor(value):
        return value.double() if value.is_floating_point() else value.clone()
    return value


def _agree(op, got, typed, exact):
    """`typed` is PyTorch's result in the sample's own type, and `exact` is that in float64."""
    if not torch.is_tensor(typed):
        assert got == typed
        return
    assert got.shape == typed.shape
    assert got.dtype in (typed.dtype, torch.float32 if typed.is_floating_point() else torch.int32)
    if "empty" in op.name:  # The contents are arbitrary.
        return
    if not typed.is_floating_point():
        # A comparison may go either way where a constant is rounded, as it is in `typed`.
        assert ((got == typed) | (got == exact)).all()
        return
    error = ARITHMETIC_ERROR if typed.dtype == torch.float32 else ROUNDING_ERROR
    scale = max(1, exact.nan_to_num(0, 0, 0).abs().max().item()) if exact.numel() else 1
    close = functools.partial(
        torch.isclose, got.double(), rtol=error["rtol"], atol=error["atol"] * scale, equal_nan=True
    )
    assert (close(exact.double()) | close(typed.double())).all()


def _is_out_of_scope(sample):
    """Whether it has a type that kernels cannot hold."""
    values = pytree.tree_leaves((sample.input, sample.args, sample.kwargs))
    types = [getattr(x, "dtype", x) for x in values]
    return any(isinstance(t, torch.dtype) and (t.is_complex or t == torch.float64) for t in types)


def _as_function(op, sample):
    """The sample's leaves, and the call as a function of its tensors and of one more."""
    leaves, spec = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))

    def call(*tensors):
        rest, own = iter(tensors), tensors[-1].device
        filled = [next(rest) if torch.is_tensor(x) else x for x in leaves]
        first, args, kwargs = spec.unflatten(filled)
        if "device" in kwargs or not any(map(torch.is_tensor, leaves)):
            kwargs = {**kwargs, "device": own}
        return op.op(first, *args, **kwargs)

    return leaves, call


def _check(op, sample):
    """True if the sample gives PyTorch's results and writes, and False if it is refused."""
    leaves, call = _as_function(op, sample)

    def outcome(fn, convert):
        tensors = [*(convert(x) for x in leaves if torch.is_tensor(x)), torch.zeros(())]
        return pytree.tree_leaves((fn(*tensors), tensors))

    try:
        got = outcome(fw.fuse(call), torch.clone)
    except fw.FusewrightError:
        return False
    typed = outcome(call, torch.clone)
    try:
        exact = outcome(call, _widened)
    except RuntimeError:  # The sample names a type, which float64 operands do not fit.
        exact = typed
    for results in zip(got, typed, exact, strict=True):
        _agree(op, *results)
    return True


def outcomes(name, dtype, most=None):
    """Whether each sample of that type was taken. A wrong result is an AssertionError."""
    found = []
    for op in operators()[name]:
        if not op.supports_dtype(dtype, "cpu") or dtype in DIFFERENCES.get(name, ()):
            continue
        with warnings.catch_warnings(action="ignore"):
            samples = [x for x in op.sample_inputs("cpu", dtype) if not _is_out_of_scope(x)]
            for sample in samples[:: -(-len(samples) // most) if most and samples else 1]:
                try:
                    found.append(_check(op, sample))
                except AssertionError as problem:
                    problem.add_note(f"{name} in {dtype}: {sample.summary()}")
                    raise
    return found


def _gradients(fn, leaves, first_only):
    tensors = [
        x.detach().clone().requires_grad_(x.requires_grad) for x in leaves if torch.is_tensor(x)
    ]
    results = [y for y in pytree.tree_leaves(fn(*tensors, torch.zeros(()))) if torch.is_tensor(y)]
    results = results[:1] if first_only else results
    wanted, torch_seed = [x for x in tensors if x.requires_grad], torch.manual_seed(0)
    cotangents = [torch.randint(-4, 5, y.shape, generator=torch_seed) for y in results]
    terms = [(y * g).sum() for y, g in zip(results, cotangents, strict=True) if y.requires_grad]
    return torch.autograd.grad(sum(terms), wanted, materialize_grads=True) if terms else ()


def check_gradients(name, most=6):
    """Some fp32 samples have PyTorch's gradients wherever those are finite, or are refused."""
    first_only = name.startswith("native_")  # Their statistics have no gradient in PyTorch.
    for op in (op for op in operators()[name] if op.supports_autograd):
        if not op.supports_dtype(torch.float32, "cpu") or "empty" in name:
            continue
        with warnings.catch_warnings(action="ignore"):
            samples = op.sample_inputs("cpu", torch.float32, requires_grad=True)
            samples = [x for x in samples if not _is_out_of_scope(x)]
            for sample in samples[:: -(-len(samples) // most) or 1]:
                leaves, call = _as_function(op, sample)
                try:
                    got = _gradients(fw.fuse(call), leaves, first_only)
                except fw.FusewrightError:
                    continue
                expected = _gradients(call, leaves, first_only)
                for ours, theirs in zip(
                    got or map(torch.zeros_like, expected), expected, strict=False
                ):
                    finite = theirs.isfinite()
                    error = (ours - theirs)[finite].norm()
                    assert error <= 1e-3 * theirs[finite].norm() + 1e-4, sample.summary()


def support(name):
    """The heading of the manual that the operator belongs under, if it has one."""
    if not any(any(outcomes(name, dtype, most=4)) for dtype in TYPES[:3]):
        return None
    by_type = {dtype: outcomes(name, dtype) for dtype in TYPES}
    usual = [taken for dtype in TYPES[:2] if (taken := by_type[dtype])] or by_type.values()
    if any(taken and all(taken) for taken in usual):
        return "Every sample"
    return "Most samples" if any(2 * sum(t) > len(t) for t in by_type.values()) else None


def listed():
    """The operators of the manual, each with its heading."""
    sections = re.findall(r"(?s)## (.*?)\n.*?```\n(.*?)```", PAGE.read_text("utf-8"))
    return {
        re.sub(r"^F\.", "nn.functional.", name): heading
        for heading, names in sections
        for name in names.split()
    }


def write_manual(found):
    def filled(section):
        names = (name for name, heading in found.items() if heading == section[2])
        text = " ".join(sorted(name.replace("nn.functional.", "F.") for name in names))
        return f"{section[1]}{textwrap.fill(text, 110)}\n```"

    page = re.sub(r"(?s)(## (.*?)\n.*?```\n).*?```", filled, PAGE.read_text("utf-8"))
    PAGE.write_text(page, "utf-8")


if __name__ == "__main__":
    write_manual({name: support(name) for name in operators()})
