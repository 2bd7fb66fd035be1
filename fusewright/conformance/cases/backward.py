"""Derived gradients. Whole numbers keep the cotangents of matmuls exact in 16 bits."""

import math
from typing import Any

import torch
from torch.nn import functional

import fusewright as fw
from fusewright.conformance.case import Case, Data, Function, M, Pinned, Value
from fusewright.conformance.cases.common import BF16, F32
from fusewright.conformance.cases.groups import grouped, offsets
from fusewright.conformance.cases.weights import between
from fusewright.frontend.active import ACTIVE
from fusewright.frontend.autodiff import differentiate
from fusewright.frontend.tensor import Tensor
from fusewright.ir.graph import Graph
from fusewright.ir.interface import Slot

_OUTPUT = Slot("result", 0)


def _derived(fn: Function, count: int) -> Function:
    """Both passes as one function, from a cotangent to the first `count` arguments' gradients."""

    def both(cotangent: Tensor, *args: Tensor) -> list[Tensor]:
        active = ACTIVE.get()
        assert active is not None
        active.is_training = True
        y, forward = fn(*args), Graph("", tuple(x.node for x in args), ())
        assert y.shape == cotangent.shape
        wanted = [node.attrs["name"] for node in forward.inputs[:count]]
        joint = differentiate(y.solver, forward, {_OUTPUT: y.node}, wanted)
        gradients = Graph("", (), tuple(joint.gradients[name] for name in wanted))
        gradients = gradients.substituted({joint.cotangents[_OUTPUT]: cotangent.node})
        return [Tensor(y.solver, node) for node in gradients.results]

    return both


def _by_autograd(fn: Function, count: int) -> Function:
    def both(cotangent: Value, *args: Value) -> Any:
        wanted = [x.clone().requires_grad_() for x in args[:count]]
        with torch.enable_grad():
            return torch.autograd.grad(fn(*wanted, *args[count:]), wanted, cotangent)

    return both


def _case(name: str, fn: Function, count: int, *args: Data, **options: Any) -> Case:
    """`args` start with the cotangent."""
    oracle, dtypes = options.pop("oracle", fn), [x.dtype for x in args[1 : count + 1]]
    functions = _derived(fn, count), _by_autograd(oracle, count)
    return Case(f"backward-{name}", *functions, args, dtypes, **{"sizes": (130, 1), **options})


def _signs(*shape: int | str) -> Data:
    return between(-1, 2, shape, BF16)


def gated(x: Value, first: Value, second: Value) -> Value:
    gate, up = (x @ first.T).chunk(2, dim=-1)
    return (gate.clamp(-2, 2) * up).to(x.dtype) @ second.T


def _ragged_k(name: str, pinned: Pinned) -> Case:
    """The gradient of grouped weights. The rows before and after all groups hold NaN."""
    marks = torch.tensor([3, 3, 4, 68, 199, 290])

    def rows(width: int) -> Data:
        def fill(shape: list[int], source: torch.Generator) -> torch.Tensor:
            signs = torch.randint(-1, 2, shape, generator=source).float()
            signs[: marks[0]] = signs[marks[-1] :] = math.nan
            return signs

        return Data((M, width), fill=fill)

    return _case(
        f"ragged-k-{name}",
        lambda w, x, marks: fw.grouped_matmul(x, w.mT, marks),
        1,
        *(
            rows(200),
            _signs(5, 200, 137),
            rows(137),
            Data((6,), torch.int32, fill=lambda *_: marks),
        ),
        oracle=lambda w, x, marks: grouped(x, w, marks)[0],
        sizes=(300, 70),
        pinned=pinned,
    )


CASES = [
    _case(
        "gated-mlp",
        gated,
        3,
        *(between(-1, 2, (M, 24), F32), _signs(M, 16), _signs(272, 16), _signs(24, 136)),
        kernels=6,
    ),
    _case(
        "layer-norm",
        lambda x, gain, bias: functional.layer_norm(x, [1000], gain, bias),
        3,
        *(Data((M, 1000), F32), Data((M, 1000)), Data((1000,), F32), Data((1000,), F32)),
        kernels=2,
    ),
    _case(
        "bias-of-a-head",
        lambda bias, x, w, ids: functional.cross_entropy(x @ w.T + bias, ids, reduction="none"),
        1,
        *(Data((M,), F32), Data((777,), F32), Data((M, 64)), Data((777, 64), scale=0.2)),
        between(0, 777, (M,), torch.int64),
        kernels=3,
    ),
    _case(
        "groups",
        lambda x, w, marks: fw.grouped_matmul(x, w.mT, marks),
        2,
        *(between(-1, 2, (M, 72), F32), _signs(M, 40), _signs(3, 72, 40), offsets(3)),
        oracle=lambda x, w, marks: grouped(x, w, marks)[0],
        kernels=3,
    ),
    _ragged_k("clustered", {"tile": (128, 128), "cluster": (2, 1)}),
    _ragged_k("split", {"swap_ab": True, "split_k": 2}),
]
