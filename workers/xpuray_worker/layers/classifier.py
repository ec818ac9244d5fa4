"""The one row that turns a decoder's last hidden state into a score. Every rank holds it whole."""

import torch
from torch import Tensor

from xpuray_worker.config import ConfigError
from xpuray_worker.layers.parts import Parts
from xpuray_worker.models.tensors import EMBEDDING, HEAD, Slice


def load_classifier(parts: Parts, label_ids: tuple[int, int] | None, *, is_tied: bool) -> Tensor:
    """[hidden] in float32. With `label_ids` it is the head's row of the second, less that of the first."""
    weights, hidden, vocab = parts.weights, parts.architecture.hidden_size, parts.architecture.vocab_size
    if label_ids is None:
        return weights.load(Slice("score.weight", (1, hidden)), dtype=torch.float32)[0]
    if max(label_ids) >= vocab:
        raise ConfigError(f"The model has {vocab:,} tokens, and scores by token {max(label_ids):,}. Check --tokenizer.")
    name = EMBEDDING if is_tied and not weights.stores(f"{HEAD}.weight") else HEAD
    rows = (Slice(f"{name}.weight", (vocab, hidden), range(token, token + 1)) for token in label_ids)
    both = weights.load(*rows, dtype=torch.float32)
    return both[1] - both[0]
