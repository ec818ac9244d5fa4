"""A step cut into its decodes and its prompts, since each has kernels of its own.

In a call with a prompt, attention gives a decode's whole context to one work-group, and the delta net pads a decode to
64 tokens.
"""

from dataclasses import dataclass

from torch import Tensor

from xpuray_kernels.ops.interface import Batch


@dataclass(frozen=True)
class Part:
    are_decodes: bool
    sequences: slice
    tokens: slice
    query_starts: Tensor  # [sequences + 1] int32, from 0


def split(batch: Batch) -> list[Part]:
    """Only the parts that are not empty."""
    count, starts = batch.num_decodes, batch.query_starts.contiguous()
    parts = []
    if count:
        parts.append(Part(True, slice(count), slice(count * batch.decode_width), starts[: count + 1]))
    if count < len(batch.host_query_lens):
        parts.append(Part(False, slice(count, None), slice(count, None), starts[count:] - count if count else starts))
    return parts
