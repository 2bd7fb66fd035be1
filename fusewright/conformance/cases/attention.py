"""Attention: PyTorch's function, plain code with each kind of mask, and paged caches.

Scores are whole multiples of ln 2. So each weight is a power of two, whichever maximum it is taken
around, and rounding it changes nothing.
"""

import inspect
import math
from typing import Any

import torch
from torch.nn import functional

import fusewright as fw
from fusewright.conformance.case import Case, Data, Function, M, Value
from fusewright.conformance.cases.common import BF16, F16, F32
from fusewright.conformance.cases.formats import E4M3
from fusewright.conformance.cases.softmaxes import softmax_exactly
from fusewright.conformance.quantization import Quantization
from fusewright.passes.candidates import SPLIT_PIN

LN2 = math.log(2)
_SIZES = 203, 1, 64
_HEADS, _PAGES, _PAGES_OF_EACH = 3, 24, 5


def _queries(*shape: int | str, dtype: torch.dtype = BF16) -> Data:
    """Mostly zeros, so that many keys share the weight."""
    return Data(
        shape, dtype, fill=lambda n, source: (0.3 * torch.randn(n, generator=source)).round()
    )


def _qkv(
    width: int = 64,
    values: int = 64,
    heads: tuple[int, int] = (_HEADS, _HEADS),
    lengths: tuple[int | str, int | str] = (M, M),
    dtype: torch.dtype = BF16,
) -> list[Data]:
    return [
        _queries(2, heads[0], lengths[0], width, dtype=dtype),
        Data((2, heads[1], lengths[1], width), dtype, whole=True),
        Data((2, heads[1], lengths[1], values), dtype),
    ]


def _positions(q: Value, k: Value, lib: Any) -> tuple[Value, Value]:
    return lib.arange(q.shape[-2])[:, None], lib.arange(k.shape[-2])


def _case(name: str, fn: Function, exactly: Function, args: list[Data], **options: Any) -> Case:
    """Every length stays symbolic. Plain code needs `reassociate`."""
    named = zip(inspect.signature(fn).parameters, args, strict=False)
    lengths = {own: [arg.shape.index(M)] for own, arg in named if M in arg.shape}
    options = {"sizes": _SIZES, "reassociate": "sdpa" not in name, **options}
    return Case(name, fn, exactly, args, dynamic=lengths, **options)


def _sdpa(name: str, args: list[Data], pinned: Any = None, **options: Any) -> Case:
    def fn(q: Value, k: Value, v: Value, mask: Value = None) -> Value:
        return functional.scaled_dot_product_attention(q, k, v, mask, scale=LN2, **options)

    def exactly(q: Value, k: Value, v: Value, mask: Value = None) -> Value:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = q @ k.mT * LN2
        if options.get("is_causal"):
            mask = torch.ones(scores.shape[-2:]).tril()
        elif mask is not None and mask.is_floating_point():
            scores, mask = scores + mask, None
        return softmax_exactly(scores, mask)[0] @ v

    return _case(f"sdpa-{name}", fn, exactly, args, pinned=pinned or {})


def _plain(name: str, body: Function, *extra: Data) -> Case:
    """`body(products, query, key, *extra)` gives `fw.softmax`'s arguments, in either library."""

    def fn(q: Value, k: Value, v: Value, *rest: Value) -> Value:
        return fw.softmax(*body(q @ k.mT, *_positions(q, k, fw), *rest)).to(v.dtype) @ v

    def exactly(q: Value, k: Value, v: Value, *rest: Value) -> Value:
        return softmax_exactly(*body(q @ k.mT, *_positions(q, k, torch), *rest))[0] @ v

    return _case(f"attend-{name}", fn, exactly, [*_qkv(), *extra])


def _masked(name: str, mask: Function, *extra: Data) -> Case:
    return _plain(name, lambda s, *rest: (s * LN2, mask(*rest)), *extra)


def _given(*values: Any, dtype: torch.dtype = torch.int32) -> Data:
    return Data((len(values),), dtype, fill=lambda *_: torch.tensor(values))


def as_in_transformers(q: Value, k: Value, v: Value) -> Value:
    """Tokens come before heads, and the mask is a triangle of ones."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
    hidden = ~q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril()
    weights = (q @ k.transpose(2, 3) * LN2).masked_fill(hidden, -math.inf).softmax(-1)
    return (weights.to(v.dtype) @ v).transpose(1, 2).flatten(2)


def packed(q: Value, k: Value, v: Value, offsets: Value) -> Value:
    document = fw.group_of_row(offsets, q.shape[-2])
    query, key = _positions(q, k, fw)
    seen = (document[:, None] == document) & (key <= query)
    return fw.softmax(q @ k.mT * LN2, seen).to(BF16) @ v


def packed_exactly(q: Value, k: Value, v: Value, offsets: Value) -> Value:
    document = torch.bucketize(torch.arange(k.shape[-2]), offsets[1:-1], right=True)
    return softmax_exactly(q @ k.mT * LN2, (document[:, None] == document).tril())[0] @ v


def with_statistics(softmax: Function, lib: Any) -> Function:
    """A gate, and the logarithm of each row's sum."""

    def fn(q: Value, k: Value, v: Value, gate: Value) -> Any:
        query, key = _positions(q, k, lib)
        p, top, total = softmax(q @ k.mT * LN2, key <= query)
        return ((p.to(v.dtype) @ v) * gate.sigmoid()).to(v.dtype), top + total.log()

    return fn


def latent(softmax: Function) -> Function:
    """As in DeepSeek: all heads share one cache, which is the values and a part of the keys."""

    def fn(q: Value, rotary_q: Value, cache: Value, rotary_k: Value) -> Value:
        return softmax((q @ cache.mT + rotary_q @ rotary_k.mT) * LN2).to(cache.dtype) @ cache

    return fn


def paged(q: Value, keys: Value, values: Value, table: Value, lengths: Value) -> Value:
    """The queries are (sequences, heads of keys, queries that share one, features)."""
    k, v = (pages[table].flatten(1, 2).transpose(1, 2).to(BF16) for pages in (keys, values))
    seen = (fw.arange(k.shape[2]) < lengths[:, None])[:, None, None]
    return fw.softmax(q @ k.mT * LN2, seen).to(BF16) @ fw.where(seen.mT, v, 0).to(BF16)


def paged_exactly(q: Value, keys: Value, values: Value, table: Value, lengths: Value) -> Value:
    def one(q: Value, own: Value, length: Value) -> Value:
        k, v = (pages[own].flatten(0, 1)[:length].transpose(0, 1) for pages in (keys, values))
        return (q @ k.mT * LN2).softmax(-1) @ v

    return torch.stack([*map(one, q, table, lengths)])


def _paged(name: str, page: int, dtype: torch.dtype, ranges: int, width: int = 64) -> Case:
    """Every slot that no sequence uses holds NaN."""
    lengths = _PAGES_OF_EACH * page, 1, 0, 2 * page + 3
    table = (torch.arange(4 * _PAGES_OF_EACH) * 7 % _PAGES).view(4, -1)

    def cache(shape: list[int], source: torch.Generator) -> torch.Tensor:
        slots = table[..., None] * page + torch.arange(page)
        used = torch.cat([own.flatten()[:n] for own, n in zip(slots, lengths, strict=True)])
        pages = torch.full(shape, math.nan)
        pages.flatten(0, 1)[used] = torch.randn(len(used), *shape[2:], generator=source).round()
        return pages

    pages = Data((_PAGES, page, 2, width), dtype, fill=cache)
    args = [_queries(4, 2, 4, width), pages, pages, _given(*table.tolist()), _given(*lengths)]
    pinned = {SPLIT_PIN: ranges}
    return _case(f"paged-{name}", paged, paged_exactly, args, sizes=(1,), pinned=pinned)


def _few_on_fp8(name: str, stored: torch.dtype, dtype: torch.dtype, unit: float) -> Case:
    """The queries are multiples of `unit`, which float16 may not hold."""

    def fn(q: Value, k: Value, v: Value) -> Value:
        keys, values = (x.to(q.dtype) for x in (k, v))
        return functional.scaled_dot_product_attention(q, keys, values, scale=LN2 / unit)

    def queries(shape: list[int], source: torch.Generator) -> torch.Tensor:
        return (0.3 * torch.randn(shape, generator=source)).round() * unit

    cache = Data((2, _HEADS, M, 64), stored, whole=True)
    args = [Data((2, _HEADS, 11, 64), dtype, fill=queries), cache, cache]
    return _case(f"sdpa-fp8-cache-{name}", fn, fn, args, pinned={"tile": (16, 64)})


def _causal(q: Value, k: Value, v: Value) -> Value:
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=LN2)


def rotated(q: Value, k: Value, v: Value, signs: Value) -> Value:
    """The kernel computes its queries, as it would with a rotary embedding."""
    low, high = q.chunk(2, -1)
    return _causal(torch.cat([high * signs, low], -1).to(q.dtype), k, v)


def of_int8(q: Value, k: Value, v: Value, scales: Value) -> Value:
    """Each key and value has a scale."""
    return _causal(q, *((x * scales).to(q.dtype) for x in (k, v)))


def _lowest_from(end: Value, key: Value, scores: Value) -> Value:
    """As `transformers` masks. A query with no key then weighs all of them alike."""
    return scores.masked_fill(key >= end, torch.finfo(F32).min)


def _bias_for_some(scores: Value, query: Value, key: Value, bias: Value) -> Value:
    """Some warps have no query that reads the bias, some have a few, and some have only those."""
    is_plain = (query < 37) | (query >= 150)
    return ((scores + bias[key // 4].masked_fill(is_plain, 0)) * LN2, key <= query + 20)


def _powers_of_two(shape: list[int], source: torch.Generator) -> torch.Tensor:
    return 2.0 ** torch.randint(2, shape, generator=source)


def _added_mask(shape: list[int], source: torch.Generator) -> torch.Tensor:
    steps = torch.randint(-3, 3, shape, generator=source)
    return torch.where(steps == 2, -math.inf, steps * LN2)


_SIGNS = Data((48,), fill=lambda n, source: torch.randn(n, generator=source).sign())
_BYTES = Data(
    (2, 3, M, 64), torch.int8, fill=lambda n, source: torch.randn(n, generator=source).round()
)
_INT8_CACHE = [_BYTES, _BYTES, Data((2, 3, M, 1), F32, fill=_powers_of_two)]
_TOKENS_FIRST = [_queries(2, M, 4, 32), Data((2, M, 2, 32), whole=True), Data((2, M, 2, 32))]

CASES = [
    _sdpa("full", _qkv()),
    _sdpa("causal", _qkv(128, 128, dtype=F16), is_causal=True),
    _sdpa("grouped-queries", _qkv(32, 32, (6, 2)), is_causal=True, enable_gqa=True),
    _sdpa("odd-heads", _qkv(72, 41, (1, 1), (37, M))),
    _sdpa("many-steps", _qkv(heads=(1, 1), lengths=(M, 1100))),
    _sdpa("wide-heads", _qkv(256, 256, (1, 1), (M, 70)), is_causal=True),
    _sdpa(
        "boolean-mask", [*_qkv(lengths=(M, 100)), Data((2, 1, 1, 100), torch.bool, plant={0: 0})]
    ),
    _sdpa("added-mask", [*_qkv(lengths=(33, 100)), Data((_HEADS, 33, 100), F32, fill=_added_mask)]),
    _sdpa("split-keys", _qkv(heads=(8, 2), lengths=(1, M)), {SPLIT_PIN: 4}, enable_gqa=True),
    _masked("window", lambda query, key: (key <= query) & (query - key < 70)),
    _masked("both-ways", lambda query, key: abs(query - key) <= 40),
    _masked("chunks", lambda query, key: (key // 48 == query // 48) & (key < query)),
    _masked("every-third", lambda query, key: (query - key) % 3 == 0),
    _masked(
        "prefix",
        lambda query, key, prefix: (key <= query) | (key < prefix[:, None, None, None]),
        _given(150, 0),
    ),
    _plain("soft-cap", lambda s, *_: ((5 * (s / 5).tanh()).round() * LN2,)),
    _plain(
        "alibi",
        lambda s, query, key, slopes: (
            (s + slopes[:, None, None] * (key - query)) * LN2,
            key <= query,
        ),
        _given(1, 2, 0),
    ),
    _plain(
        "sinks",
        lambda s, query, key, sinks: (s * LN2, key < query, sinks[:, None, None]),
        Data((_HEADS,), F32, 5),
    ),
    _plain(
        "learned-bias",
        lambda s, query, key, table: ((s + table[(query - key).clamp(-8, 8)]) * LN2,),
        Data((17,), whole=True),
    ),
    _plain("bias-for-some-queries", _bias_for_some, Data((64,), whole=True)),
    _case(
        "attend-as-in-transformers",
        as_in_transformers,
        as_in_transformers,
        _TOKENS_FIRST,
    ),
    _case(
        "attend-packed",
        packed,
        packed_exactly,
        [*_qkv(), _given(0, 1, 1, 60, 190, 203)],
        kernels=2,
    ),
    _case(
        "attend-with-statistics",
        with_statistics(lambda x, mask: fw.softmax(x, mask, return_stats=True), fw),
        with_statistics(softmax_exactly, torch),
        [*_qkv(), Data((2, _HEADS, M, 64))],
        dtypes=[BF16, F32],
    ),
    _case(
        "attend-latent",
        latent(fw.softmax),
        latent(lambda x: x.softmax(-1)),
        [
            _queries(2, 16, 128),
            _queries(2, 16, 32),
            *(Data((2, M, n), whole=True) for n in (128, 32)),
        ],
    ),
    _case(
        "sdpa-to-fp8",
        lambda q, k, v: fw.quantize(_causal(q, k, v).transpose(1, 2).flatten(2), fw.FP8_1x128),
        lambda q, k, v: Quantization(_causal(q, k, v).transpose(1, 2).flatten(2), fw.FP8_1x128),
        _qkv(64, 128),
        dtypes=[None],
    ),
    _case("sdpa-rotated-queries", rotated, rotated, [*_qkv(96, 80), _SIGNS]),
    _case("sdpa-scaled-int8-cache", of_int8, of_int8, [_queries(2, 3, M, 64), *_INT8_CACHE]),
    _plain("huge-scores", lambda s, query, key: ((s - (query + 1) * 2.0**14) * 1024,)),
    _plain("lowest-for-a-mask", lambda s, query, key: (_lowest_from(query - 5, key, s * LN2),)),
    _few_on_fp8("huge-queries", E4M3, BF16, 2.0**60),
    _few_on_fp8("tiny-queries", torch.float8_e5m2, BF16, 2.0**-100),
    _few_on_fp8("float16", E4M3, F16, 1),
    _paged("bf16", 16, BF16, 1),
    _paged("odd-pages", 13, BF16, 1),
    _paged("fp8-split", 64, E4M3, 4),
    _paged("long-e5m2", 300, torch.float8_e5m2, 1, width=80),
]
