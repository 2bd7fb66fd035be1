"""Cross-entropy after a GEMM, in several spellings. None stores the logits."""

import math

import torch
from torch.nn import functional

import fusewright as fw
from fusewright.conformance.case import Case, Data, M, Value
from fusewright.conformance.cases.common import (
    BF16,
    COOPERATIVE,
    F32,
    PINGPONG,
    SWAPPED,
    WHOLE_W,
    WHOLE_X,
    N,
    W,
    X,
)
from fusewright.conformance.cases.weights import between

IGNORED = -100


def _targets(shape: list[int], generator: torch.Generator) -> torch.Tensor:
    targets = torch.randint(N, shape, generator=generator, device="cpu")
    targets[1::5] = IGNORED
    return targets


TARGETS = Data((M,), torch.int64, fill=_targets)


def _hit(y: Value, targets: Value) -> Value:
    return fw.arange(y.shape[-1]) == targets[:, None]


def _log_softmax(y: Value) -> Value:
    shifted = -y.amax(-1, keepdim=True) + y
    return shifted - fw.log(fw.exp(shifted).sum(-1, keepdim=True))


def _loss(y: Value, targets: Value) -> Value:
    return -fw.where(_hit(y, targets), _log_softmax(y), 0.0).sum(-1)


def _exactly(y: Value, targets: Value, smoothing: float = 0.0) -> Value:
    return functional.cross_entropy(y, targets, reduction="none", label_smoothing=smoothing)


def with_temperature(x: Value, w: Value, targets: Value, temperature: Value) -> Value:
    y = x @ w.T
    scaled = (y - y.amax(-1, keepdim=True)) / temperature
    total = (2 ** (scaled * math.log2(math.e))).sum(-1, keepdim=True)
    return fw.where(_hit(y, targets), fw.log(total) - scaled, 0.0).sum(-1)


def one_hot_of_softmax(x: Value, w: Value, targets: Value) -> Value:
    y = fw.softcap(x @ w.T, 3.0)
    return -(_hit(y, targets).float() * fw.log(fw.softmax(y))).sum(-1)


def smoothed(x: Value, w: Value, targets: Value) -> Value:
    y = (x @ w.T).to(BF16)
    loss = 0.9 * _loss(y, targets) - 0.1 * _log_softmax(y).mean(-1)
    return fw.where(targets == IGNORED, 0.0, loss)


def mean_with_z_loss(x: Value, w: Value, targets: Value) -> Value:
    y, kept = x @ w.T, targets != IGNORED
    z = fw.logsumexp(y)
    loss = z - fw.where(_hit(y, targets), y, 0.0).sum(-1) + 0.01 * z**2
    return fw.where(kept, loss, 0.0).sum() / kept.sum()


def mean_with_z_loss_exactly(x: Value, w: Value, targets: Value) -> Value:
    y = x @ w.T
    return (_exactly(y, targets) + 0.01 * y.logsumexp(-1) ** 2)[targets != IGNORED].mean()


def soft_labels_and_entropy(x: Value, w: Value, labels: Value) -> Value:
    logp = _log_softmax(x @ w.T)
    return -(labels * logp).sum(-1), -(fw.exp(logp) * logp).sum(-1)


def soft_labels_and_entropy_exactly(x: Value, w: Value, labels: Value) -> Value:
    y = x @ w.T
    return _exactly(y, labels), _exactly(y, y.softmax(-1))


def loss_and_argmax(x: Value, w: Value, targets: Value) -> Value:
    y = x @ w.T
    return _loss(y, targets), fw.where(y == y.amax(-1, keepdim=True), fw.arange(N), N).amin(-1)


def of_next_tokens(x: Value, w: Value, targets: Value) -> Value:
    """The rows that count are not evenly spaced, and the last block of columns is short."""
    return (x @ w.T)[:, :12].log_softmax(-1).gather(-1, targets[:, 1:13, None])


CASES = [
    Case(
        "cross-entropy",
        lambda x, w, bias, targets: _loss(x @ w.T + bias, targets),
        lambda x, w, bias, targets: _exactly(x @ w.T + bias, targets),
        [X, W, Data((N,), F32), TARGETS],
        kernels=2,
    ),
    Case(
        "cross-entropy-temperature",
        with_temperature,
        lambda x, w, targets, temperature: _exactly(x @ w.T / temperature, targets),
        [X, W, TARGETS, 0.75],
        kernels=2,
        pinned=PINGPONG,
    ),
    Case(
        "cross-entropy-one-hot-soft-capped",
        one_hot_of_softmax,
        lambda x, w, targets: _exactly(3 * torch.tanh(x @ w.T / 3), targets),
        [X, W, TARGETS],
        kernels=2,
        pinned=COOPERATIVE,
    ),
    Case(
        "cross-entropy-rounded-and-smoothed",
        smoothed,
        lambda x, w, targets: _exactly((x @ w.T).to(BF16).double(), targets, 0.1),
        [WHOLE_X, WHOLE_W, TARGETS],
        kernels=2,
        pinned=SWAPPED,
    ),
    Case(
        "cross-entropy-mean-with-z-loss",
        mean_with_z_loss,
        mean_with_z_loss_exactly,
        [X, W, TARGETS],
        kernels=4,
    ),
    Case(
        "cross-entropy-soft-labels-and-entropy",
        soft_labels_and_entropy,
        soft_labels_and_entropy_exactly,
        [X, W, Data((M, N), scale=0.125)],
        [F32, F32],
        kernels=2,
        pinned=PINGPONG,
    ),
    Case(
        "cross-entropy-and-argmax",
        loss_and_argmax,
        lambda x, w, targets: (_exactly(x @ w.T, targets), (x @ w.T).argmax(-1)),
        [WHOLE_X, WHOLE_W, TARGETS],
        [F32, torch.int64],
        kernels=2,
    ),
    Case(
        "cross-entropy-of-next-tokens",
        of_next_tokens,
        of_next_tokens,
        [Data((M, 13, 72)), Data((N, 72)), between(0, N, (M, 13), torch.int64)],
        kernels=2,
        sizes=(50, 1),
    ),
]
