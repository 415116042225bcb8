"""Attention with a soft cap on its scores, which torch's CPU kernel lacks.

After the cap, each function takes the arguments of that kernel's. It holds the scores, in float32.
"""

from typing import Any

from torch import Tensor


def _by_key_head(key: Tensor, *tensors: Tensor) -> list[Tensor]:
    """As [rows, key heads, heads that share each, tokens, ...]."""
    return [tensor.float().unflatten(1, (key.shape[1], -1)) for tensor in tensors]


def capped_attention(
    softcap: float, *inputs: Any, attn_mask: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    query, key, value = _by_key_head(inputs[1], *inputs[:3])
    scores = (query @ key.mT).mul_(scale / softcap).tanh_().mul_(softcap).add_(attn_mask)
    normalisers = scores.logsumexp(-1)
    output = scores.sub_(normalisers[..., None]).exp_() @ value
    return output.flatten(1, 2).to(inputs[0].dtype), normalisers.flatten(1, 2)


def capped_attention_backward(
    softcap: float, *inputs: Any, attn_mask: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    grad_output, query, key, value, output, normalisers = _by_key_head(inputs[2], *inputs[:6])
    bent = (query @ key.mT).mul_(scale / softcap).tanh_()
    weights = (bent * softcap).add_(attn_mask).sub_(normalisers[..., None]).exp_()
    by_score = (grad_output @ value.mT).sub_((grad_output * output).sum(-1, keepdim=True))
    by_score.mul_(weights).mul_((1 - bent.square_()) * scale)
    by_key, by_value = (by_score.mT @ query).sum(2), (weights.mT @ grad_output).sum(2)
    return (by_score @ key).flatten(1, 2), by_key, by_value
