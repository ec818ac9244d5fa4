"""The cache of a group that replaces another, and may find less memory free than that one did. Pure."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from xpuray_worker.config import AUTO_LENGTH, ConfigError
from xpuray_worker.protocol.messages import Capacity
from xpuray_worker.scheduling.cache_size import ONLY_JUST_FITS, Sizer
from xpuray_worker.scheduling.sizing import Limits

OVERDRAFT = 0.05  # of the card, beyond --gpu-memory-utilization
SMALLEST_STEP = 512
SEQUENCES_BESIDE_A_SHORTER_CONTEXT = 4

_ADVICE = "See what else uses the card, and start the server again once that has ended."


def resize_cache(sizer: Sizer, limits: Limits, earlier: Capacity) -> tuple[Capacity, list[str]]:
    """Open sequences were admitted for the `earlier` context, so that is the last thing to give way.

    It comes with a sentence for whatever did.
    """
    limits = replace(limits, max_model_len=earlier.max_model_len)
    config = sizer.config.replace(max_model_len=earlier.max_model_len)

    def size(limits: Limits, *, is_frugal: bool = False, **changes: object) -> Capacity:
        return replace(sizer, config=config.replace(**changes)).size(limits, is_frugal=is_frugal)

    with suppress(ConfigError):
        capacity = size(limits)
        return capacity, _losses(earlier, capacity)
    if (tight := sizer.size_tightly(limits)) and not _losses(earlier, tight):
        return tight, [ONLY_JUST_FITS]

    utilization = min(1.0, config.gpu_memory_utilization + OVERDRAFT)
    overdraft = (
        f"A restart found less memory free, so the cache takes up to {utilization - config.gpu_memory_utilization:.0%} "
        f"of the card beyond --gpu-memory-utilization. {_ADVICE}"
    )
    notes = [overdraft] if utilization > config.gpu_memory_utilization else []
    for smaller in _ever_smaller(replace(limits, max_num_seqs=min(limits.max_num_seqs, earlier.max_num_seqs))):
        with suppress(ConfigError):
            capacity = size(smaller, is_frugal=True, gpu_memory_utilization=utilization)
            return capacity, [*notes, *_losses(earlier, capacity)]

    modest = replace(
        limits,
        max_num_seqs=min(limits.max_num_seqs, SEQUENCES_BESIDE_A_SHORTER_CONTEXT),
        max_num_batched_tokens=min(limits.max_num_batched_tokens, SMALLEST_STEP),
    )
    capacity = size(modest, gpu_memory_utilization=utilization, max_model_len=AUTO_LENGTH)
    return capacity, [*notes, *_losses(earlier, capacity)]


def _ever_smaller(limits: Limits) -> Iterator[Limits]:
    """A smaller step leaves more for the cache, and fewer sequences need fewer states."""
    yield limits
    while limits.max_num_batched_tokens // 2 >= max(SMALLEST_STEP, limits.max_num_seqs):
        limits = replace(limits, max_num_batched_tokens=limits.max_num_batched_tokens // 2)
        yield limits
    while limits.max_num_seqs > 1:
        limits = replace(limits, max_num_seqs=limits.max_num_seqs // 2)
        yield limits


def _losses(earlier: Capacity, now: Capacity) -> list[str]:
    figures = (
        ("tokens of context", earlier.max_model_len, now.max_model_len),
        ("sequences at once", earlier.max_num_seqs, now.max_num_seqs),
        ("tokens in a step", earlier.max_num_batched_tokens, now.max_num_batched_tokens),
        ("tokens of cache", earlier.cache_tokens, now.cache_tokens),
    )
    losses = [f"{after:,} {name}, not {before:,}" for name, before, after in figures if after < before]
    return [f"A restart found less memory free, and has {'; '.join(losses)}. {_ADVICE}"] if losses else []
