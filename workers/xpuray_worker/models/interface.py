"""What the runner needs of a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from xpuray_kernels.interface import Batch, CacheShape, KVCache


class Model(ABC):
    """One rank's part of a model. Every rank makes the same calls, and none of them waits for the device."""

    cache_shapes: list[CacheShape]  # one for each layer
    num_collectives: int  # in one forward pass

    @abstractmethod
    def forward(self, token_ids: Tensor, batch: Batch, caches: Sequence[KVCache], kept: Tensor | None) -> Tensor:
        """[tokens, hidden] after the final norm, for int64 ids within the vocabulary. It fills the batch's slots.

        With `kept`, the result has only the tokens at those indices, and the last layer can spare the others.
        """

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocab_size] in the model's dtype, whole on every rank."""
