"""Sampling from shards of the vocabulary. `ops/candidates.py` describes the table."""

import math

import torch
from torch import Tensor

from xpuray_kernels.backends.reference.sampling import MIN_TEMPERATURE, gumbel, row_keys
from xpuray_kernels.ops.candidates import MAX_COUNT, MAX_DEPTH, UNITS_PER_NAT, Place, candidate_words
from xpuray_kernels.ops.interface import SamplingInputs

_LOWEST = -(2**31)


def find_candidates(logits: Tensor, inputs: SamplingInputs | None, place: Place, size: int) -> Tensor:
    rows, width = logits.shape
    if inputs is None:
        peaks, columns = logits.max(dim=-1)
        table = logits.new_zeros((2, rows, place.world_size), dtype=torch.int32)
        table[0, :, place.rank] = _with_inf_for_nan(peaks).view(torch.int32)
        table[1, :, place.rank] = columns + place.first_id
        return table

    logits = torch.nn.functional.pad(_with_inf_for_nan(logits), (0, max(0, size - width)), value=-math.inf)
    ids = torch.arange(place.first_id, place.first_id + logits.shape[1], dtype=torch.int32, device=logits.device)
    units = (inputs.temperature[:, None] > 0) * UNITS_PER_NAT
    noise = gumbel(row_keys(inputs.seeds, inputs.positions), ids).mul_(units).int()
    scale = UNITS_PER_NAT / inputs.temperature.clamp(min=MIN_TEMPERATURE)[:, None]
    top_k = _top_k(inputs)
    best = logits.topk(size - 1)
    floor = best.values.gather(1, torch.where(top_k > 0, top_k, size).clamp_(max=size - 1).long() - 1)
    depths = _depths(logits, best.values[:, :1], scale)

    is_tied, is_rest = logits == floor, (logits < floor) & (logits > -math.inf)
    tied = torch.where(is_tied, noise, _LOWEST).argmax(1, keepdim=True)
    rest = torch.where(is_rest, noise - depths, _LOWEST).argmax(1, keepdim=True)
    masses = (depths * -(2.0**-24)).exp2_()
    rest_count = (masses * is_rest).sum(1, keepdim=True).div_(masses.gather(1, rest)).round_().clamp_(max=MAX_COUNT)
    columns = torch.cat((best.indices[:, :-1], tied, rest), dim=1)
    tied_count = is_tied.sum(1, keepdim=True) * (floor > -math.inf)
    counts = torch.cat([each.int() for each in (best.values[:, :-1] > floor, tied_count, rest_count)], dim=1)
    values = logits.gather(1, columns).masked_fill_(counts == 0, -math.inf)
    own = values.view(torch.int32), noise.gather(1, columns), ids[columns], counts, scale.view(torch.int32)
    table = counts.new_zeros(rows, place.world_size, candidate_words(size))
    table[:, place.rank] = torch.cat(own, dim=1)
    return table


def pick_candidate(table: Tensor, inputs: SamplingInputs | None) -> Tensor:
    if inputs is None:
        peaks, ranks = table[0].view(torch.float32).max(dim=-1, keepdim=True)
        return table[1].gather(1, ranks).long().masked_fill_(~peaks.isfinite(), -1)[:, 0]

    bits, noise, ids, counts = (each.flatten(1) for each in table[..., :-1].chunk(4, dim=-1))
    logits, scale = bits.view(torch.float32), table[:, 0, -1:].view(torch.float32)
    peaks = logits.amax(1, keepdim=True)
    depths = _depths(logits, peaks, scale)
    weights = _weights(depths)
    keys = torch.where(bits < 0, bits & 0x7FFFFFFF, -bits)  # the highest logit has the least
    ordered, order = keys.sort()
    num_above = torch.searchsorted(ordered, keys)

    def sum_above(amounts: Tensor) -> Tensor:
        in_order = amounts.gather(1, order)
        return (in_order.cumsum(1) - in_order).gather(1, num_above)

    top_k, top_p = _top_k(inputs), inputs.top_p[:, None]
    is_kept = (counts > 0) & (weights.float() >= inputs.min_p[:, None] * 2.0**30)
    is_kept &= (top_k <= 0) | (sum_above(counts) < top_k)
    masses = weights * counts * is_kept
    wanted = (top_p * masses.sum(1, keepdim=True).float()).clamp_(min=1)
    is_kept &= (top_p >= 1) | (sum_above(masses).float() < wanted)
    scores = torch.where(is_kept, noise - depths, _LOWEST)
    tokens = torch.where(scores == scores.amax(1, keepdim=True), ids, 2**31 - 1).amin(1)
    return tokens.long().masked_fill_(~peaks[:, 0].isfinite(), -1)


def _with_inf_for_nan(logits: Tensor) -> Tensor:
    return logits.float().nan_to_num(math.inf, math.inf, -math.inf)


def _top_k(inputs: SamplingInputs) -> Tensor:
    """A greedy row is one with a top_k of 1 and no noise."""
    return torch.where(inputs.temperature > 0, inputs.top_k, 1)[:, None]


def _depths(logits: Tensor, peaks: Tensor, scale: Tensor) -> Tensor:
    return (peaks - logits).mul_(scale).nan_to_num_(MAX_DEPTH).clamp_(max=MAX_DEPTH).int()


def _weights(depths: Tensor) -> Tensor:
    """2^30 for the peak, and half as much for each bit of depth. By a series in integers, as `exp` differs by card."""
    nats = (depths & 0xFFFFFF).long() * 744_261_118 >> 24  # ln 2, like the rest in units of 2^-30
    series = torch.zeros_like(nats)
    for power in range(9, -1, -1):
        series = 2**30 // math.factorial(power) - (series * nats >> 30)
    return series >> (depths >> 24).clamp_(max=31)
