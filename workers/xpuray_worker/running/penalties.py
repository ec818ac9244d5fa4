"""What a request does to the logits before sampling: biases, a minimum length, the three penalties, and a mask.

All but the mask is worked out from the row's tokens in each step, so a resumed sequence has no state to restore, and a
draft counts for the positions after it.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from xpuray_worker.device import Device
from xpuray_worker.protocol.messages import NO_PENALTIES
from xpuray_worker.running.input_batch import InputBatch
from xpuray_worker.scheduling.plan import StepMasks

ROWS_AT_ONCE = 32  # bounds the memory for token counts
_BITS = [1 << place for place in range(8)]


class Places(NamedTuple):
    """Where each row of logits samples."""

    rows: list[int]
    lengths: Tensor  # the tokens before it
    longest: int  # at least the largest of those


def adjust(
    logits: Tensor, span: range, places: Places, batch: InputBatch, device: Device, masks: StepMasks | None
) -> None:
    """Changes float32 `logits`, which are those of the tokens in `span`."""
    masked = set(masks.places if masks else ())
    biases: list[tuple[int, int, int, float]] = []  # a place, a column, the length from which it ends, and the bias
    penalised: list[int] = []
    for place, row in enumerate(places.rows):
        if row not in batch.adjusted:
            continue
        sampling = batch.sampling[row]
        own = [(token, places.longest + 1, bias) for token, bias in sampling.logit_bias]
        if sampling.min_tokens and place not in masked:  # a mask has seen to the minimum length
            own += [(token, batch.prompt_lens[row] + sampling.min_tokens, -np.inf) for token in sampling.stop_token_ids]
        biases += [(place, token - span.start, end, bias) for token, end, bias in own if token in span]
        if sampling.penalties != NO_PENALTIES:
            penalised.append(place)
    if biases:
        *whole, values = zip(*biases, strict=True)
        index, columns, ends = device.upload(whole)
        applied = device.upload(values, np.float32).where(places.lengths[index] < ends, 0)
        logits.index_put_((index, columns), applied, accumulate=True)
    for start in range(0, len(penalised), ROWS_AT_ONCE):
        some = penalised[start : start + ROWS_AT_ONCE]
        index = device.upload(some)
        own_places = Places([places.rows[place] for place in some], places.lengths[index], places.longest)
        logits[index] = _penalise(logits[index], span, own_places, batch, device)
    if masks and masks.places:
        index = device.upload(masks.places)
        packed = np.frombuffer(masks.bits, np.uint8).reshape(len(masks.places), -1)
        own_bytes = device.upload(packed[:, span.start // 8 : -(-span.stop // 8)].copy(), np.uint8)
        bits = (own_bytes[:, :, None] & device.upload(_BITS, np.uint8)).flatten(1)[:, span.start % 8 :]
        logits[index] = logits[index].masked_fill_(bits[:, : len(span)] == 0, -np.inf)


def _penalise(logits: Tensor, span: range, places: Places, batch: InputBatch, device: Device) -> Tensor:
    """Repetition counts prompt and output. Frequency and presence count the output alone."""
    rows = places.rows
    repetition, frequency, presence = device.upload([batch.sampling[row].penalties for row in rows], np.float32).T
    row_ids, prompt_ends = device.upload([rows, [batch.prompt_lens[row] for row in rows]])
    counts_prompts = any(batch.sampling[row].repetition_penalty != 1 for row in rows)
    first = 0 if counts_prompts else min(batch.prompt_lens[row] for row in rows)
    tokens = batch.tokens[:, first : places.longest][row_ids].long() - span.start  # [rows, positions]
    positions = torch.arange(first, first + tokens.shape[1], device=tokens.device)
    known = (positions < places.lengths[:, None]) & (tokens >= 0) & (tokens < len(span))
    generated, tokens = known & (positions >= prompt_ends[:, None]), tokens.clamp_(0, len(span) - 1)

    if counts_prompts:
        seen = torch.zeros_like(logits).scatter_add_(1, tokens, known.float()) > 0
        damped = torch.where(logits > 0, logits / repetition[:, None], logits * repetition[:, None])
        logits = torch.where(seen, damped, logits)
    counts = torch.zeros_like(logits).scatter_add_(1, tokens, generated.float())
    return logits.sub_(frequency[:, None] * counts + presence[:, None] * (counts > 0))
