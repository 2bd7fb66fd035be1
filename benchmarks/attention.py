"""The rows of attention: `prefill`, `custom-scores` and `paged-decode`."""

from __future__ import annotations

import functools
import importlib
import itertools
import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import fusewright as fw
from benchmarks.programs import Program
from benchmarks.shapes import MODELS, Model, log_uniform
from benchmarks.workload import Function, Peer, Workload, normal, repacking

_KEYS, _TOKENS = (512, 16384), 16384
"""The range of a sequence's length, and the tokens of a batch of prompts."""
_MOST_SEQUENCES, _MOST_CACHED = 256, 1 << 18
_WINDOW, _CAP, _DOCUMENTS, _DISTANCES = 1024, 30.0, 8, 128


class Options(NamedTuple):
    """Functions of tensors of positions `i` and `j`, which mean the same in every contender."""

    mask: Function | None = lambda i, j, keys: j <= i
    score: Function = lambda s, head, i, j, table: s
    has_sinks: bool = False


KINDS = {
    "full": Options(mask=None),
    "causal": Options(),
    "window": Options(lambda i, j, keys: (j <= i) & (i - j < _WINDOW)),
    "soft cap": Options(score=lambda s, *_: (s / _CAP).tanh() * _CAP),
    "sinks": Options(has_sinks=True),
    "bias": Options(score=lambda s, h, i, j, table: s + table[(i - j).clamp(0, _DISTANCES - 1)]),
    "ALiBi": Options(score=lambda s, h, i, j, _: s + (j - i) * (-(h + 1) / 4).exp2()),
    "packed": Options(lambda i, j, keys: (j <= i) & (j >= i - i % -(-keys // _DOCUMENTS))),
    "prefix": Options(lambda i, j, keys: (j <= i) | (j < keys // 4)),
}
_PREFILL, _CUSTOM = list(KINDS)[:5], list(KINDS)[5:]


def _ours(options: Options) -> Any:
    def attention(q: Any, k: Any, v: Any, table: Any) -> Any:
        _, heads, keys, width = q.shape
        k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
        head, i, j = fw.arange(heads)[:, None, None], fw.arange(keys)[:, None], fw.arange(keys)
        scores = options.score(q @ k.mT * int(width) ** -0.5, head, i, j, table)
        sink = table[:heads, None, None] if options.has_sinks else None
        weights = fw.softmax(scores, options.mask and options.mask(i, j, int(keys)), sink)
        return (weights.to(v.dtype) @ v).to(v.dtype)

    return fw.fuse(attention, reassociate=True)


def _exactly(options: Options, q: Any, k: Any, v: Any, table: Any) -> Any:
    """A head at a time, since all their scores would not fit."""
    (batch, heads, keys, width), result = q.shape, torch.empty_like(q)
    j = torch.arange(keys, device=q.device)
    i = j[:, None]
    for b, h in itertools.product(range(batch), range(heads)):
        own = b, h * k.shape[1] // heads
        scores = options.score(q[b, h] @ k[own].T * width**-0.5, j.new_tensor(h), i, j, table)
        if options.mask:
            scores = scores.where(options.mask(i, j, keys), -math.inf)
        sink = table[h] if options.has_sinks else q.new_tensor(-math.inf)
        result[b, h] = (scores - scores.logsumexp(1, keepdim=True).logaddexp(sink)).exp() @ v[own]
    return result


def _flex(options: Options, keys: int) -> Function:
    """Its block mask is made once, and is not timed."""

    @functools.cache
    def blocks(device: torch.device) -> Any:
        def mask(batch: Any, head: Any, i: Any, j: Any) -> Any:
            return options.mask and options.mask(i, j, keys)

        return options.mask and create_block_mask(mask, None, None, keys, keys, device)

    def attention(q: Any, k: Any, v: Any, table: Any, block_mask: Any) -> Any:
        def score(s: Any, batch: Any, head: Any, i: Any, j: Any) -> Any:
            return options.score(s, head, i, j, table)

        return flex_attention(q, k, v, score, block_mask, enable_gqa=True)

    torch.compiler.reset()
    compiled: Function = torch.compile(attention, dynamic=False)
    return lambda q, *rest: compiled(q, *rest, blocks(q.device))


def _cudnn(is_causal: bool, q: Any, k: Any, v: Any, *_: Any) -> Any:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=True)


def _flash_attention_4(kind: str) -> Function:
    """It takes tokens before heads, which are views here."""
    attend = importlib.import_module("flash_attn.cute").flash_attn_func
    given = {
        "causal": kind != "full",
        "window_size": (_WINDOW - 1, 0) if kind == "window" else (None, None),
        "softcap": _CAP if kind == "soft cap" else 0.0,
    }

    def attention(q: Any, k: Any, v: Any, table: Any) -> Any:
        sinks = table[: q.shape[1]] if kind == "sinks" else None
        tokens_first = (x.transpose(1, 2) for x in (q, k, v))
        y, _ = attend(*tokens_first, learnable_sink=sinks, **given)
        return y.transpose(1, 2)

    return attention


def prefill(row: str, kind: str, model: Model, batch: int, keys: int) -> Workload:
    def inputs(device: str) -> list[torch.Tensor]:
        counts = model.heads, model.kv_heads, model.kv_heads
        qkv = (normal(device, batch, heads, keys, model.head_size) for heads in counts)
        return [*qkv, normal(device, _DISTANCES)]

    options = KINDS[kind]
    if kind in _CUSTOM:
        peers = {"FlexAttention": Peer(functools.partial(_flex, options, keys))}
    else:
        peers = {"FlashAttention-4": Peer(functools.partial(_flash_attention_4, kind))}
    if kind in ("full", "causal"):
        peers["cuDNN"] = Peer(lambda: functools.partial(_cudnn, kind == "causal"), warm=False)
    case = Program(kind, (batch, model.heads, keys, model.head_size), f"{model.kv_heads} shared")
    oracle = functools.partial(_exactly, options)
    return Workload(row, str(case), inputs, _ours(options), oracle, peers, case=case)


@fw.fuse
def paged(q: Any, keys: Any, values: Any, table: Any, lengths: Any) -> Any:
    k, v = (pages[table].flatten(1, 2).transpose(1, 2).to(q.dtype) for pages in (keys, values))
    seen = (fw.arange(k.shape[2]) < lengths[:, None])[:, None, None]
    return scaled_dot_product_attention(q, k, v, seen, enable_gqa=True).to(q.dtype)


def decode(model: Model, batch: int, keys: int, page: int, dtype: torch.dtype) -> Workload:
    """All sequences have one length, so that a peer without pages needs no mask."""
    pages, shape = -(-keys // page), (model.kv_heads, model.head_size)

    def inputs(device: str) -> list[torch.Tensor]:
        caches = (normal(device, batch * pages, page, *shape).to(dtype) for _ in range(2))
        table = torch.randperm(batch * pages).view(batch, pages).to(device, torch.int32)
        lengths = torch.full((batch,), keys, dtype=torch.int32, device=device)
        return [normal(device, batch, model.heads, 1, model.head_size), *caches, table, lengths]

    def unpaged(q: Any, k: Any, v: Any, table: Any, _: Any) -> Any:
        dense = (x.to(q.dtype)[table].flatten(1, 2)[:, :keys].transpose(1, 2) for x in (k, v))
        return q, *(x.contiguous() for x in dense)

    def exactly(*args: Any) -> Any:
        q, k, v = unpaged(*args)
        scores = q.view(batch, model.kv_heads, -1, model.head_size) @ k.mT / model.head_size**0.5
        return (scores.softmax(-1) @ v).view_as(q)

    peers = {"cuDNN, unpaged BF16": repacking(unpaged, functools.partial(_cudnn, False))}
    kind = "BF16" if dtype == torch.bfloat16 else "FP8"
    case = Program(kind, (batch, model.heads, keys, model.head_size), f"pages of {page}")
    traffic = 2 * batch * keys * math.prod(shape) * dtype.itemsize
    return Workload(
        "paged-decode", str(case), inputs, paged, exactly, peers, traffic=traffic, case=case
    )


def _prompts(row: str, kinds: list[str], count: int, seed: int) -> list[Workload]:
    generator, found = random.Random(f"{row} {seed}"), []
    for kind in itertools.islice(itertools.cycle(kinds), count):
        model, keys = generator.choice(MODELS), log_uniform(generator, *_KEYS)
        found.append(prefill(row, kind, model, _TOKENS // keys, keys))
    return found


def _steps(seed: int) -> list[Workload]:
    generator, found = random.Random(f"paged-decode {seed}"), []
    for page, dtype in [*itertools.product((16, 64), (torch.bfloat16, torch.float8_e4m3fn))] * 5:
        batch = log_uniform(generator, 1, _MOST_SEQUENCES)
        keys = log_uniform(generator, _KEYS[0], min(_KEYS[1], _MOST_CACHED // batch))
        found.append(decode(generator.choice(MODELS), batch, keys, page, dtype))
    return found


ROWS: dict[str, Callable[[int], list[Workload]]] = {
    "prefill": functools.partial(_prompts, "prefill", _PREFILL, 30),
    "custom-scores": functools.partial(_prompts, "custom-scores", _CUSTOM, 10),
    "paged-decode": _steps,
}
