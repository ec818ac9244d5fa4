"""Sizes the cache beside a vision tower, which is whole on rank 0. Pure.

The tower comes last: the context and the speculation stay as they would be without it.
"""

from contextlib import suppress
from dataclasses import replace

from msgspec import structs

from xpuray_worker.config import AUTO_LENGTH, ConfigError, EngineConfig, RestartConfig
from xpuray_worker.models.vision import Tower
from xpuray_worker.protocol.messages import Capacity
from xpuray_worker.scheduling.cache_size import Sizer
from xpuray_worker.scheduling.copies import STAGING_BYTES
from xpuray_worker.scheduling.images.places import held_tokens
from xpuray_worker.scheduling.resizing import resize_cache
from xpuray_worker.scheduling.sizing import SLACK_BYTES, Limits, step_bytes, working_bytes
from xpuray_worker.scheduling.speculation.fitting import Fit, Room, limits_of

_KEPT_SEQUENCES = 0.5  # where their number was not given


def left_out(cause: object) -> str:
    return f"The vision tower is left out, so images are refused. {cause}"


def max_image_tokens(config: EngineConfig, tower: Tower) -> int:
    if tower.kind != "qwen3_5":
        return config.max_soft_tokens or tower.usual_tokens
    return max(1, config.max_pixels // tower.token_pixels) if config.max_pixels else tower.usual_tokens


def image_bytes(room: Room, tower: Tower, capacity: Capacity) -> list[int]:
    """For each rank. The tower runs before a step's layers, so it has their working memory too."""
    architecture, item_bytes, limits = room.architecture, room.item_bytes, limits_of(capacity)
    longer = replace(limits, max_num_batched_tokens=capacity.max_step_tokens)
    sizes = [
        working_bytes(architecture, longer, part, item_bytes) - working_bytes(architecture, limits, part, item_bytes)
        for part in room.split
    ]
    eager = step_bytes(room.config, architecture, replace(limits, max_num_seqs=1), room.split[0], item_bytes)
    beyond = tower.working_bytes(capacity.max_image_tokens, item_bytes) - max(0, eager - SLACK_BYTES - STAGING_BYTES)
    embeddings = held_tokens(capacity) * tower.output_size * item_bytes
    sizes[0] += tower.weight_bytes(item_bytes) + max(0, beyond) + embeddings
    return sizes


def fit_tower(room: Room, fit: Fit, tower: Tower) -> Fit:
    """`fit` is without it. It raises a `ConfigError` with the way out."""
    config, before = room.config, fit.capacity
    limits = replace(limits_of(before), max_allocation_bytes=room.limits.max_allocation_bytes)
    tokens = min(max_image_tokens(config, tower), before.max_model_len - 1)
    seeing = structs.replace(before, max_image_tokens=tokens, images_attend_both_ways=tower.attends_both_ways)
    sizes = image_bytes(room, tower, seeing)
    ranks = []
    for rank, layout, needs, size in zip(room.ranks, fit.layouts, fit.needs, sizes, strict=True):
        # Ranks that share a card split what is free on it.
        taken = config.ranks_per_device * needs.fixed_bytes + (sizes[0] if config.ranks_per_device > 1 else size)
        ranks.append(replace(rank, layout=layout, free_bytes=rank.free_bytes and max(0, rank.free_bytes - taken)))
    sizer = Sizer(config.replace(max_model_len=limits.max_model_len), room.architecture, room.item_bytes, ranks)
    sizer = replace(sizer, speculation=before.speculation, image_limits=(tokens, tower.attends_both_ways))
    with suppress(ConfigError):
        capacity, losses = _size(sizer, limits)
        if _keeps_enough(config, before, capacity) and room.holds(capacity, ranks):
            return replace(fit, capacity=_with_fewer_drafts(capacity), losses=losses or fit.losses)
    context = f"a context of {before.max_model_len:,} tokens"
    raise ConfigError(f"Its {sizes[0] / 2**30:.1f} GiB do not fit beside {context}. {_advice(sizer, limits)}")


def _size(sizer: Sizer, limits: Limits) -> tuple[Capacity, list[str]]:
    if isinstance(config := sizer.config, RestartConfig) and config.earlier.max_image_tokens:
        return resize_cache(sizer, limits, config.earlier)
    return sizer.size(limits), []


def _keeps_enough(config: EngineConfig, before: Capacity, now: Capacity) -> bool:
    fewest = before.max_num_seqs * (1 if config.max_num_seqs else _KEPT_SEQUENCES)
    is_as_long = now.max_model_len >= before.max_model_len
    return is_as_long and now.max_num_seqs >= fewest and now.max_num_batched_tokens >= before.max_num_batched_tokens


def _with_fewer_drafts(capacity: Capacity) -> Capacity:
    """As the batch may have become smaller."""
    if (drafts := capacity.speculation) is None:
        return capacity
    rows = min(drafts.max_rows, capacity.max_num_seqs)
    drafts = structs.replace(drafts, max_rows=rows, max_tokens=min(drafts.max_tokens, rows * drafts.widths[-1]))
    return structs.replace(capacity, speculation=drafts)


def _advice(sizer: Sizer, limits: Limits) -> str:
    config = sizer.config
    if config.kv_cache_memory_bytes or config.num_gpu_blocks_override:
        return "Leave --kv-cache-memory-bytes and --num-gpu-blocks-override out."
    more = "make room with --gpu-memory-utilization or more cards"
    with suppress(ConfigError):
        shorter = replace(sizer, config=config.replace(max_model_len=AUTO_LENGTH)).size(limits).max_model_len
        if shorter < limits.max_model_len:
            return f"Lower --max-model-len to {shorter:,}, or {more}."
    return f"Lower --max-num-seqs, or {more}."
