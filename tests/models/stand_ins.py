"""Plain PyTorch in place of the GPU-only packages that fla's layers call."""

from itertools import pairwise

import torch
import torch.nn.functional as F


def _scores(q, k, causal, window_size=(-1, -1), softmax_scale=None):
    """Tokens come before heads in the arguments, and after them in the result."""
    k = k.repeat_interleave(q.shape[-2] // k.shape[-2], -2)
    scores = torch.einsum("...qhd,...khd->...hqk", q.float(), k.float())
    behind = torch.arange(q.shape[-3])[:, None] - torch.arange(k.shape[-3])
    hidden = (behind < 0) & causal
    if window_size[0] >= 0:
        hidden = hidden | (behind > window_size[0])
    return (scores * (softmax_scale or q.shape[-1] ** -0.5)).masked_fill(hidden, -torch.inf)


def _mixed(weights, v):
    repeated = v.repeat_interleave(weights.shape[-3] // v.shape[-2], -2)
    return torch.einsum("...hqk,...khd->...qhd", weights, repeated.float()).to(v.dtype)


def _spans(cu_seqlens_q, cu_seqlens_k):
    sides = ([slice(*ends) for ends in pairwise(c.tolist())] for c in (cu_seqlens_q, cu_seqlens_k))
    return list(zip(*sides, strict=True))


def flash_attn_func(q, k, v, **options):
    return _mixed(_scores(q, k, **options).softmax(-1), v)


def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **rest):
    spans = _spans(cu_seqlens_q, cu_seqlens_k)
    return torch.cat([flash_attn_func(q[a], k[b], v[b], **rest) for a, b in spans])


def _flash_attn_varlen_forward(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, causal, **_):
    spans = _spans(cu_seqlens_q, cu_seqlens_k)
    scores = [_scores(q[a], k[b], causal, softmax_scale=softmax_scale) for a, b in spans]
    out = [_mixed(s.softmax(-1), v[b]) for s, (_, b) in zip(scores, spans, strict=True)]
    return torch.cat(out), torch.cat([s.logsumexp(-1) for s in scores], -1), None, None


def _flash_attn_varlen_backward(dout, q, k, v, out, softmax_lse, dq, dk, dv, **options):
    """`out` and `softmax_lse` may be those of a softmax over more keys than are given."""
    scale = options["softmax_scale"]
    for a, b in _spans(options["cu_seqlens_q"], options["cu_seqlens_k"]):
        scores = _scores(q[a], k[b], options["causal"], softmax_scale=scale)
        weights = (scores - softmax_lse[:, a, None]).exp()
        by_weight = torch.einsum("qhd,khd->hqk", dout[a], v[b])
        by_score = weights * (by_weight - (dout[a] * out[a]).sum(-1).T[..., None]) * scale
        dq[a] = _mixed(by_score, k[b])
        dk[b] = _mixed(by_score.mT, q[a])
        dv[b] = _mixed(weights.mT, dout[a])


def cat_block_mask(mask_mod, B, H, Q_LEN, KV_LEN):
    return mask_mod(0, 0, torch.arange(Q_LEN)[:, None], torch.arange(KV_LEN))


def cat_attention(q, k, v, block_mask):
    """FlexAttention has no backward pass on a CPU."""
    return F.scaled_dot_product_attention(q, k, v, block_mask)


def mamba3_siso_combined(Q, K, V, ADT, DT, Trap, Q_bias, K_bias, Angles, D, Z, cu_seqlens, **_):
    """A decaying scan that uses each input. It has the shapes of Mamba-3's, but not its values."""
    places = torch.arange(V.shape[1])
    seen = places[:, None] >= places
    if cu_seqlens is not None:
        documents = torch.bucketize(places, cu_seqlens, right=True)
        seen = seen & (documents[:, None] == documents)
    decay = (ADT[..., None, :] * seen) @ (seen & (places[:, None] > places)).to(ADT.dtype)
    queries = (Q + Q_bias) * Angles.cos().mean(-1, keepdim=True)
    weights = torch.einsum("bqhd,bkhd->bhqk", queries.to(K.dtype), K + K_bias) * decay.exp() * seen
    mixed = _mixed(weights * (DT * Trap.sigmoid())[..., None, :], V)
    return (mixed + D[:, None] * V) * F.silu(Z)
