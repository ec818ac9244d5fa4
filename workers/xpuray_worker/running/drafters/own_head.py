"""A drafter's own head, which may know only some of the target's tokens."""

import math
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from xpuray_worker.config import ConfigError
from xpuray_worker.layers.linear import Linear
from xpuray_worker.layers.parts import Parts
from xpuray_worker.loading.weights.files import TensorFiles
from xpuray_worker.models.tensors import Matmul

_ROW_UNIT = 128


class OwnHead:
    """Each rank holds the rows of the tokens in its shard of the target's vocabulary, so the picks need no gather."""

    def __init__(self, parts: Parts, head: Matmul, folder: Path | None) -> None:
        [whole], vocab_size = head.slices, parts.architecture.vocab_size
        span, token_ids = parts.shard.aligned(vocab_size), _target_ids(whole.shape[0], vocab_size, folder)
        is_own = (token_ids >= span.start) & (token_ids < span.stop)
        own = is_own.nonzero().flatten().tolist() or [0]
        first, stop = own[0] // _ROW_UNIT * _ROW_UNIT, min((own[-1] // _ROW_UNIT + 1) * _ROW_UNIT, len(token_ids))
        self._linear = Linear.load(parts, Matmul([replace(whole, rows=range(first, stop))]))
        self._width = len(span)
        # Other ranks' tokens go to a column after the last.
        self._columns = torch.where(is_own, token_ids - span.start, len(span))[first:stop].to(parts.weights.device)

    def logits(self, hidden: Tensor) -> Tensor:
        """Like the target's, with -inf for the tokens that it does not know."""
        known = self._linear.forward(hidden, None)
        logits = known.new_full((len(known), self._width + 1), -math.inf)
        return logits.index_copy_(1, self._columns, known)[:, : self._width]


def _target_ids(count: int, vocab_size: int, folder: Path | None) -> Tensor:
    token_ids = torch.arange(count)
    if folder is None or count == vocab_size:
        return token_ids
    entry = TensorFiles(folder).find("d2t", ("I64", "I32"), (count,))
    token_ids += entry.map()
    if token_ids.min() < 0 or token_ids.max() >= vocab_size:
        raise ConfigError(f"{entry} names tokens that the model lacks. Name a drafter that was trained for this model.")
    return token_ids
