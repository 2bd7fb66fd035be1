"""`F.scaled_dot_product_attention`, in the form that an online softmax computes."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from fusewright.frontend import library as fw
from fusewright.frontend.aten.structured import as_in_pytorch
from fusewright.frontend.tensor import Operand, Tensor
from fusewright.ir.errors import FusewrightError


def _for_each_query_head(x: Tensor, heads: int) -> Tensor:
    """A view in which each head of keys or values repeats for the queries that share it."""
    *batch, own, length, width = x.shape
    if heads % int(own):
        raise FusewrightError(
            f"{heads} heads of queries cannot share {int(own)} heads of keys. Give a multiple."
        )
    return x.unsqueeze(-3).expand(*batch, own, heads // own, length, width).flatten(-4, -3)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Operand | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The weights are rounded before they are divided by their sum, as in FlashAttention."""
    if isinstance(dropout_p, Tensor) or dropout_p:
        raise FusewrightError("A fused function has no random numbers. Leave out `dropout_p`.")
    q, k, v = map(as_in_pytorch, (query, key, value))
    if torch.float32 in (q.dtype, k.dtype, v.dtype):
        raise FusewrightError(
            "Attention takes no float32 queries, keys or values. Round them first, with "
            "`.to(torch.bfloat16)`."
        )
    if min(q.ndim, k.ndim, v.ndim) < (3 if enable_gqa else 2):
        raise FusewrightError("Attention takes tensors of (..., heads, tokens, features).")
    q.solver.keep_symbolic(k.node.shape[-2])
    if enable_gqa:
        k, v = (_for_each_query_head(x, int(q.shape[-3])) for x in (k, v))
    scores = (q @ k.mT) * (int(q.shape[-1]) ** -0.5 if scale is None else scale)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = fw.where(attn_mask, scores, -math.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask
    if is_causal:
        visible = fw.arange(k.shape[-2]) <= fw.arange(q.shape[-2])[:, None]
        scores = fw.where(visible, scores, -math.inf)

    # The result does not depend on the shift, so no gradient need go through it.
    _, weights, total = fw.exponentials(scores, scores.amax(-1, keepdim=True).detach(), -1)
    sums = weights.to(v.dtype) @ v
    return sums._copy(replace(sums.node, attrs={"online": True}), ()) * (1 / total)
