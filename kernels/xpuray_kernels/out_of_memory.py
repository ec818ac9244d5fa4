"""Tells a full device from a broken one."""

import torch

# The host allocator and Intel's runtime raise a plain RuntimeError.
_PHRASES = ("can't allocate memory", "OUT_OF_DEVICE_MEMORY")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(each in str(error) for each in _PHRASES)
