"""What several test files share."""

import contextlib
import math
import os
import subprocess
import sys
import textwrap
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import fusewright as fw
from fusewright.conformance.case import assert_close, poisoned
from fusewright.conformance.suite import gpu_target
from fusewright.driver.simulated import Simulated
from fusewright.pytrees import leaves, map_leaves

ROOT = Path(__file__).parents[1]
WITHOUT_COMPILER = "import sys; sys.modules['cutlass'] = None\n"
_WITHOUT_ML_DTYPES = "import sys; sys.modules['ml_dtypes'] = None\n"
"""Only the tests need it, but TVM FFI imports it if it can, which takes a second."""

NOT_RUN = "compiled, but needs a Hopper GPU to run"
ONLY_COMPILED = []
"""What the current test built and could not run. If there is any, it counts as skipped."""

SLOW_WITHOUT_GPU = [] if gpu_target() else [pytest.mark.exhaustive]


def sampled(names, every):
    """As parameters, of which `make test` takes one in `every` on a machine without a GPU."""
    return [
        pytest.param(name, marks=SLOW_WITHOUT_GPU) if number % every else name
        for number, name in enumerate(names)
    ]


def bf16(*shape, device="cpu"):
    return torch.randn(shape, device=device).bfloat16()


def swiglu(x, w):
    gate, up = (x @ w.T).chunk(2, dim=-1)
    return (fw.silu(gate) * up).to(x.dtype)


def swiglu_exactly(x, w):
    gate, up = (x.double() @ w.double().T).chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def schedule_at(kernel, size):
    """The cost model's choice when every size that varies is `size`."""
    return kernel.untuned(kernel.extents_at(defaultdict(lambda: size))).schedule


def built_with_each(lowered, kernel, variants):
    """The function, built once for each of `variants` as the only variant of `kernel`."""
    program = lowered._program

    def with_only(variant):
        kernels = (replace(x, variants=(variant,)) if x is kernel else x for x in program.kernels)
        return replace(program, kernels=tuple(kernels))

    return lowered._compile_all(list(map(with_only, variants)), math.inf)


def python(script, *args):
    """Start a script in a process of its own."""
    command = [sys.executable, "-c", _WITHOUT_ML_DTYPES + textwrap.dedent(script), *map(str, args)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT)


def output_of(process):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0
    return output.strip()


@contextlib.contextmanager
def locked_out(folder):
    """This process cannot enter `folder`. Root can enter anything, so it acts as nobody."""
    user = os.geteuid()
    folder.chmod(0)
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)
        folder.chmod(0o700)


def on_reference(fn, *args):
    return fw.fuse(fn)(*args)


def on_program(fn, *args):
    with poisoned():
        return Simulated(fw.fuse(fn).lower(*args))(*args)


def on_kernels(fn, *args):
    """Without a GPU the Program gives the result, so that the test goes on to compile the rest."""
    op = fw.fuse(fn).lower(*args).compile()
    if gpu_target() != "sm90":
        ONLY_COMPILED.append(op)
        return on_program(fn, *args)
    return on_device(op, args, "cuda")


def on_triton(fn, *args):
    return on_device(fw.fuse(fn, backend="triton"), args, "cuda" if gpu_target() else "cpu")


def on_device(op, args, device):
    moved = map_leaves(args, lambda value: _moved(value, device))
    with poisoned():
        result = op(*moved)
    for here, there in zip(_tensors(args), _tensors(moved), strict=True):
        here.untyped_storage().copy_(there.untyped_storage())
    return map_leaves(result, lambda value: _moved(value, "cpu"))


def _tensors(tree):
    return filter(torch.is_tensor, leaves(tree))


def _moved(value, device):
    """With its strides and its offset."""
    if not torch.is_tensor(value):
        return value
    storage = torch.UntypedStorage(value.untyped_storage().nbytes(), device=device)
    storage.copy_(value.untyped_storage())
    layout = value.storage_offset(), value.shape, value.stride()
    return torch.tensor([], device=device).view(value.dtype).set_(storage, *layout)


def like_pytorch(fn, *args, oracle=None):
    """The Graph and its scheduled Program both do what `fn` does to float64 tensors."""

    def copies(convert):
        return [convert(a) if torch.is_tensor(a) else a for a in args]

    def outcome(op, given):
        returned = op(*given)
        results = returned if isinstance(returned, tuple | list) else [returned]
        return [t for t in (*results, *given) if torch.is_tensor(t)]

    exact = copies(lambda t: t.double() if t.is_floating_point() else t.clone())
    expected = outcome(oracle or fn, exact)
    fused = fw.fuse(fn)
    for op in (fused, Simulated(fused.lower(*args))):
        with poisoned():
            actual = outcome(op, copies(torch.clone))
        for got, want in zip(actual, expected, strict=True):
            assert_close(got, want)


DOWNLOADS = pytest.mark.skipif(
    not os.environ.get("FUSEWRIGHT_TEST_DOWNLOADS"), reason="set FUSEWRIGHT_TEST_DOWNLOADS to run"
)


def real_model(question):
    """SmolLM2 in bfloat16, its tokenizer, and the arguments of `generate` for its greedy answer."""
    import transformers

    name, chat = "HuggingFaceTB/SmolLM2-135M-Instruct", [{"role": "user", "content": question}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    return model, tokenizer, {**prompt, "do_sample": False}
