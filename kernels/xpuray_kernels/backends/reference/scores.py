"""Attention with its scores written out, for what torch's fused kernel lacks: sinks and soft caps."""

import torch
from torch import Tensor

_MOST_SCORES = 1 << 24  # at a time


def weigh(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """The softmax over the last dimension, in place. `sinks` has a last dimension of 1, and joins the denominator."""
    if sinks is None:
        return torch.softmax(scores, -1, out=scores)
    peak = torch.maximum(scores.amax(-1, keepdim=True), sinks)
    scores.sub_(peak).exp_()
    return scores.div_(scores.sum(-1, keepdim=True).add_((sinks - peak).exp_()))


def cap(scores: Tensor, soft_cap: float | None) -> Tensor:
    """In place."""
    return scores.div_(soft_cap).tanh_().mul_(soft_cap) if soft_cap else scores


def attend_by_scores(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float, sinks: Tensor | None,
    soft_cap: float | None,
) -> Tensor:  # fmt: skip
    """`queries` and the result are [..., kv_heads, group, tokens, head_size], and keys [..., kv_heads, places, size].

    `mask` is added, and ends in [tokens, places]. Without one the tokens are the last places, and attend causally.
    """
    kv_heads, group, count = queries.shape[-4:-1]
    output, places = queries.new_empty(queries.shape), keys.shape[-2]
    keys, values = keys.float(), values.float()
    sinks = None if sinks is None else sinks.float().view(kv_heads, group, 1, 1)
    step = max(1, _MOST_SCORES // (queries.shape[:-2].numel() * places))
    for first in range(0, count, step):
        rows = slice(first, first + step)
        scaled = queries[..., rows, :].float() * scale
        scores = cap(scaled.flatten(-3, -2) @ keys.mT, soft_cap).unflatten(-2, (group, -1))
        if mask is not None:
            scores += mask[..., rows, :]
        elif count > 1:
            positions = torch.arange(places, device=keys.device)
            scores.masked_fill_(positions > positions[-count:, None][rows], -torch.inf)
        output[..., rows, :] = (weigh(scores, sinks).flatten(-3, -2) @ values).unflatten(-2, (group, -1))
    return output
