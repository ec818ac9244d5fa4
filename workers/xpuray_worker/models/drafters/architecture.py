"""What every drafter says of itself."""

from dataclasses import dataclass, field

from xpuray_worker.config import MAX_DRAFTS
from xpuray_worker.models.architecture import Architecture
from xpuray_worker.models.tensors import HEAD, Matmul, Tensors

FINAL_HIDDEN = -1  # as a tap: the target's output after its final norm


@dataclass(frozen=True, kw_only=True)
class DrafterArchitecture:
    method: str
    own: Architecture  # its layers, whose caches share the target's pages and state slots
    extra: Tensors = field(default=Tensors(()), hash=False)  # what stands around them, whole on every rank
    has_vocabulary: bool = False  # otherwise it uses the target's embedding and head
    taps: tuple[int, ...] = ()  # what it reads of the target: the residual stream as it enters these layers
    reads: tuple[int, ...] = ()  # if it has no cache: for each of its layers, the target's whose pages it reads
    max_drafts: int = 7  # where the length is adaptive
    max_fixed_drafts: int = MAX_DRAFTS
    reach: int = 0  # positions that it writes in its cache for any number of drafts, if it drafts a block at once

    @property
    def has_head(self) -> bool:
        """Of its own in `extra`, beside the target's embedding."""
        return any(HEAD in each.outputs for each in self.extra.matmuls)

    def matmul(self, module: str) -> Matmul:
        return next(each for each in self.extra.matmuls if module in each.outputs)
