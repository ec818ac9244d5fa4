"""A gated delta-net layer in float32: the recurrence itself for decodes, and its chunked form for prompts."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from xpuray_kernels.ops.delta import Accepted, DeltaShape, DeltaWeights, States
from xpuray_kernels.ops.interface import Batch

# Bytes of states that are gathered at once. A CPU is quickest when they stay in its cache; a GPU, when calls are few.
_CPU_GATHER_BYTES = 4 << 20
_GPU_GATHER_BYTES = 64 << 20
_CHUNK_TOKENS = 64
_SPAN_TOKENS = 256  # of a prompt at once, which bounds the working memory
_L2_EPS = 1e-6
# A decay below the exponential of this counts as 0, as a CPU is very slow with the subnormal numbers it would lead to.
_LEAST_LOG_DECAY = -40.0


def delta_net(projected: Tensor, weights: DeltaWeights, states: States, batch: Batch) -> Tensor:
    shape, state_slots, batch = weights.shape, batch.require_state_slots(), batch.with_host_lengths()
    if batch.is_tentative:
        states.require_log(len(projected))
    output = projected.new_empty((len(projected), shape.value_heads * shape.value_size))
    has_no_past = (batch.context_lens == batch.query_starts.diff())[:, None, None]
    limit = _CPU_GATHER_BYTES if projected.is_cpu else _GPU_GATHER_BYTES
    for sequences, spans in _groups(batch, max(1, limit // shape.slot_bytes(projected.itemsize))):
        slots, is_fresh = state_slots[sequences], has_no_past[sequences]
        window = states.conv.index_select(0, slots).masked_fill_(is_fresh, 0)
        state = states.recurrent.index_select(0, slots).masked_fill_(is_fresh[..., None], 0)
        for span in spans:
            rows = projected[span].unflatten(0, (len(slots), -1))
            window = torch.cat((window, rows[..., : shape.channels]), dim=1)
            log = states.logged_updates[span] if batch.is_tentative else None
            output[span] = _mix(rows, window, state, weights, log).flatten(0, 1)
            window = window[:, rows.shape[1] :]
        if not batch.is_tentative:
            states.conv.index_copy_(0, slots, window)
            states.recurrent.index_copy_(0, slots, state)
    if batch.is_tentative:
        states.logged_inputs[: len(projected)] = projected[:, : shape.channels]
    return output


def accept_tokens(weights: DeltaWeights, states: States, accepted: Accepted) -> None:
    shape, slots = weights.shape, accepted.state_slots
    states.require_log(len(slots) * accepted.width)
    sizes = len(slots), accepted.width
    inputs, updates = (log[: len(slots) * accepted.width] for log in (states.logged_inputs, states.logged_updates))
    window = torch.cat((states.conv.index_select(0, slots), inputs.unflatten(0, sizes)), dim=1)
    state = states.recurrent.index_select(0, slots)
    places = torch.arange(window.shape[1], device=slots.device)
    # Where nothing is saved, the slot itself takes that write, and then the next.
    save_slots = torch.where(accepted.save_counts > 0, accepted.save_slots, slots)
    for targets, counts in ((save_slots, accepted.save_counts), (slots, accepted.counts)):
        kept = updates.unflatten(0, sizes).where((places[: accepted.width] < counts[:, None])[..., None], 0)
        key, written, log_decay = _split_updates(kept, shape)
        key = key.repeat_interleave(shape.value_heads // shape.key_heads, dim=1)
        from_each = log_decay.flip(2).cumsum(2).flip(2)
        after_each = functional.pad(from_each[:, :, 1:], (0, 0, 0, 1))
        moved = (state * _decay(from_each[:, :, :1])).add_((key * _decay(after_each)).mT @ written)
        states.recurrent.index_copy_(0, targets, moved)
        latest = counts[:, None] + places[: shape.conv_width - 1]
        states.conv.index_copy_(0, targets, window.gather(1, latest[..., None].expand(-1, -1, shape.channels)))


def _split_updates(updates: Tensor, shape: DeltaShape) -> list[Tensor]:
    """Views of [sequences, tokens, update_size]: keys, values and log decays, as [sequences, heads, tokens, size]."""
    sizes = (shape.key_heads, shape.key_size), (shape.value_heads, shape.value_size), (shape.value_heads, 1)
    parts = updates.split_with_sizes([heads * size for heads, size in sizes], 2)
    return [part.unflatten(2, size).transpose(1, 2) for part, size in zip(parts, sizes, strict=True)]


def _groups(batch: Batch, most_decodes: int) -> Iterator[tuple[slice, list[slice]]]:
    """Sequences that advance together, and their tokens in turn."""
    for first in range(0, batch.num_decodes, most_decodes):
        decodes = slice(first, min(first + most_decodes, batch.num_decodes))
        yield decodes, [slice(decodes.start * batch.decode_width, decodes.stop * batch.decode_width)]
    start = batch.num_decodes
    for sequence in range(batch.num_decodes, len(batch.host_query_lens)):
        end = start + batch.host_query_lens[sequence]
        spans = [slice(first, min(first + _SPAN_TOKENS, end)) for first in range(start, end, _SPAN_TOKENS)]
        yield slice(sequence, sequence + 1), spans
        start = end


def _mix(rows: Tensor, window: Tensor, state: Tensor, weights: DeltaWeights, log: Tensor | None) -> Tensor:
    """Advances `state` in place. `rows` and the result are [sequences, tokens, ...]. A `log` gets the updates."""
    shape, tokens = weights.shape, rows.shape[1]
    heads, keys = shape.value_heads, 2 * shape.key_heads * shape.key_size
    inputs, taps = window.float(), weights.conv.float()
    mixed = inputs[:, :tokens] * taps[0]
    for tap in range(1, shape.conv_width):
        mixed.addcmul_(inputs[:, tap : tap + tokens], taps[tap])
    functional.silu(mixed, inplace=True)

    directions = mixed[..., :keys].unflatten(2, (2, shape.key_heads, -1))
    directions = directions * directions.square().sum(-1, keepdim=True).add_(_L2_EPS).rsqrt_()
    query, key = directions.repeat_interleave(heads // shape.key_heads, dim=3).unbind(2)
    value = mixed[..., keys:].unflatten(2, (heads, -1))
    gate, b, a = rows[..., shape.channels :].float().split_with_sizes((heads * shape.value_size, heads, heads), 2)
    log_decay = functional.softplus(a + weights.decay_biases).mul_(weights.decay_rates).neg_()

    operands = [x.transpose(1, 2) for x in (query, key, value, b.sigmoid()[..., None], log_decay[..., None])]
    if log is not None:  # token by token, so that a draft's NaN cannot reach the tokens before it
        steps = [_step(state, *each) for each in zip(*(x.split(1, dim=2) for x in operands), strict=True)]
        read, written = (torch.cat(each, dim=2) for each in zip(*steps, strict=True))
        updates = directions[:, :, 1].transpose(1, 2), written, operands[-1]
        for target, update in zip(_split_updates(log.unflatten(0, rows.shape[:2]), shape), updates, strict=True):
            target.copy_(update)
    elif tokens == 1:
        read, _ = _step(state, *operands)
    else:
        chunks = zip(*(x.split(_CHUNK_TOKENS, dim=2) for x in operands), strict=True)
        read = torch.cat([_chunk(state, *chunk) for chunk in chunks], dim=2)
    read = read.transpose(1, 2) * shape.key_size**-0.5
    normed = functional.rms_norm(read, (shape.value_size,), weights.norm.float(), weights.eps)
    return normed.flatten(2) * functional.silu(gate)


def _step(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, beta: Tensor, log_decay: Tensor
) -> tuple[Tensor, Tensor]:
    """What the token reads, and what it writes."""
    state.mul_(_decay(log_decay))
    written = (value - key @ state).mul_(beta)
    state.addcmul_(key.mT, written)
    return query @ state, written


def _chunk(state: Tensor, query: Tensor, key: Tensor, value: Tensor, beta: Tensor, log_decay: Tensor) -> Tensor:
    """As `_step` for each token in turn. All but the state are [sequences, heads, tokens, size or 1]."""
    tokens = key.shape[2]
    # Each pair's decay is a sum of its own: a difference of running sums would lose weak decays after a strong one.
    between = _decay(log_decay.expand(-1, -1, -1, tokens).tril(-1).cumsum(2)).tril_()
    since_start = _decay(log_decay.cumsum(2))
    # What a token writes depends on what those before it wrote. Decays telescope, so they apply after the inverse.
    identity = torch.eye(tokens, dtype=key.dtype, device=key.device)
    inverse = torch.linalg.solve_triangular(beta * key @ key.mT, identity, upper=False, unitriangular=True)
    written = (inverse * between) @ (value - since_start * (key @ state)).mul_(beta)
    read: Tensor = since_start * (query @ state) + (query @ key.mT).mul_(between) @ written
    state.mul_(since_start[:, :, -1:]).add_((key.mT * between[:, :, -1:]) @ written)
    return read


def _decay(log_decay: Tensor) -> Tensor:
    return functional.threshold(log_decay, _LEAST_LOG_DECAY, -torch.inf).exp_()
