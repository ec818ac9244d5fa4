"""Sampling. Each filter keeps the tokens at or above some logit, so together they come to one floor for each row."""

import math

import torch
from torch import Tensor

from xpuray_kernels.ops.interface import SamplingInputs

# Dividing by less could overflow, and sampling is as good as greedy long before.
MIN_TEMPERATURE = 1e-20


def sample(logits: Tensor, inputs: SamplingInputs | None) -> Tensor:
    peaks, tokens = logits.max(dim=-1)
    if inputs is not None:
        sample_rows = _sample_row_by_row if logits.is_cpu else sample_at_once
        tokens = torch.where(inputs.temperature > 0, sample_rows(logits, peaks, inputs), tokens)
    return tokens.masked_fill_(~peaks.isfinite(), -1)


def sample_at_once(logits: Tensor, peaks: Tensor, inputs: SamplingInputs) -> Tensor:
    """Reads no value on the host, at the price of a sort."""
    vocabulary = logits.shape[1]
    scaled = (logits.float() - peaks[:, None]) / inputs.temperature.clamp(min=MIN_TEMPERATURE)[:, None]
    ordered = scaled.sort(dim=-1, descending=True).values
    top_k = torch.where(inputs.top_k > 0, inputs.top_k, vocabulary).clamp_(max=vocabulary).long()[:, None]
    floor = torch.maximum(inputs.min_p.log()[:, None], ordered.gather(1, top_k - 1))
    mass = ordered.exp().masked_fill_(ordered < floor, 0).cumsum(dim=-1)
    top_p = inputs.top_p[:, None]
    last = (mass < top_p * mass[:, -1:]).sum(dim=-1, keepdim=True).clamp_(max=vocabulary - 1)
    floor = torch.where(top_p < 1, torch.maximum(floor, ordered.gather(1, last)), floor)
    ids = torch.arange(vocabulary, dtype=torch.int32, device=logits.device)
    scores = gumbel(row_keys(inputs.seeds, inputs.positions), ids).add_(scaled)
    return scores.masked_fill_(scaled < floor, -math.inf).argmax(dim=-1)


def _sample_row_by_row(logits: Tensor, peaks: Tensor, inputs: SamplingInputs) -> Tensor:
    """On a CPU the settings are at hand, so each row pays only for its own filters and for the tokens they keep."""
    keys = row_keys(inputs.seeds, inputs.positions)
    every_id = torch.arange(logits.shape[1], dtype=torch.int32)
    columns = (peaks, inputs.temperature, inputs.min_p, inputs.top_k, inputs.top_p)
    tokens = [0] * len(logits)
    for row, (peak, temperature, min_p, top_k, top_p) in enumerate(zip(*(c.tolist() for c in columns), strict=True)):
        if temperature == 0 or not math.isfinite(peak):
            continue
        ids, scaled = every_id, (logits[row].float() - peak).div_(max(temperature, MIN_TEMPERATURE))
        if min_p > 0:
            ids, scaled = _keep(ids, scaled, math.log(min_p))
        if 0 < top_k < len(ids):
            ids, scaled = _keep(ids, scaled, float(scaled.topk(top_k).values[-1]))
        if top_p < 1:
            ids, scaled = _keep(ids, scaled, _nucleus_floor(scaled, top_p))
        tokens[row] = int(ids[gumbel(keys[row], ids).add_(scaled).argmax()])
    return torch.tensor(tokens, dtype=torch.int64)


def _keep(ids: Tensor, scaled: Tensor, floor: float) -> tuple[Tensor, Tensor]:
    kept = (scaled >= floor).nonzero().squeeze(1)
    return ids[kept], scaled[kept]


def _nucleus_floor(scaled: Tensor, top_p: float) -> float:
    # Weights under e^-80 count for nothing, and their denormal results are slow.
    wanted = top_p * float(scaled.clamp(min=-80).exp_().sum())
    for count in (64, 2048, len(scaled)):
        best = scaled.topk(min(count, len(scaled))).values
        last = int((best.exp().cumsum(dim=0) < wanted).sum())
        if last < len(best):
            return float(best[last])
    return -math.inf


def row_keys(seeds: Tensor, positions: Tensor) -> Tensor:
    """Two int32 hashes of each row's seed and position, as [rows, 2, 1]."""
    low, high, position = seeds.int(), (seeds >> 32).int(), positions.int()
    seed = _mix(low + 0x3C6EF372)
    keys = torch.stack((seed ^ _mix(position + 0x1B873593), _mix(seed ^ high) + position), dim=1)
    return _mix(keys).unsqueeze(2)


def gumbel(keys: Tensor, token_ids: Tensor) -> Tensor:
    """Noise for int32 ids, under one row's keys or those of all rows. The Triton kernels compute the same bits."""
    first, second = keys.unbind(-2)
    bits = _mix(_mix(token_ids + first).bitwise_xor_(second)).bitwise_and_(0x7FFFFFFF)
    # Winners come from uniforms near 0, where float32 is finest, so that rare tokens keep their true odds.
    uniform = bits.float().add_(0.5).mul_(2.0**-31).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _mix(x: Tensor) -> Tensor:
    """A bijection on 32 bits, in place. Products wrap, and the masks make the shifts logical."""
    x.bitwise_xor_((x >> 16).bitwise_and_(0xFFFF)).mul_(0x21F0AAAD)
    x.bitwise_xor_((x >> 15).bitwise_and_(0x1FFFF)).mul_(0x735A2D97)
    return x.bitwise_xor_((x >> 15).bitwise_and_(0x1FFFF))
