"""How large the batch and the cache can be. Pure."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import groupby

from xpuray_worker.config import AUTO_LENGTH, ConfigError, EngineConfig
from xpuray_worker.models import Architecture
from xpuray_worker.models.blocks import Attention
from xpuray_worker.protocol.messages import Capacity
from xpuray_worker.scheduling.pages import pages_for

HOST_MEMORY_SHARE = 0.1  # for the caches of all CPU ranks together
SCORED_ROWS = 128  # prompt logprobs are computed this many positions at a time
LOGIT_COPIES = 6  # in float32, while a step samples
SLACK_BYTES = 512 << 20  # graphs, library workspaces, fragmentation
MAX_GRAPH_BUCKET = 512
LARGE_CARD_BYTES = 70 << 30  # such a card is also fast enough to take a burst of prompts in large steps
CHUNK_BESIDE_DECODES = 1024  # the default of --long-prefill-token-threshold
STATE_SLOTS_A_SEQUENCE = 3  # its own, and snapshots at the end of its prompt and of its output
FEWEST_STATE_SLOTS = 8  # a longer context is not worth a server for one user
DEQUANTIZING_BYTES = 512 << 20  # a large product unpacks a quantized weight in pieces


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    max_pages: int | None = None  # where the card limits the size of one allocation


@dataclass(frozen=True)
class RankMemory:
    """One rank with its weights loaded. The engine measures it, and `xpuray plan` predicts it."""

    page_bytes: int  # over all layers
    slot_bytes: int  # of one state of linear attention, over all layers
    total_bytes: int  # of its card, or of its host
    free_bytes: int | None  # None on the CPU


def size_cache(
    config: EngineConfig, architecture: Architecture, limits: Limits, item_bytes: int, ranks: list[RankMemory]
) -> Capacity:
    """Divides the ranks' memory into pages and state slots. It has no graphs yet."""
    page_bytes, slot_bytes = [rank.page_bytes for rank in ranks], [rank.slot_bytes for rank in ranks]

    def room_bytes(limits: Limits, rank: RankMemory) -> int:
        if config.kv_cache_memory_bytes:
            return config.kv_cache_memory_bytes
        if rank.free_bytes is None:
            return int(HOST_MEMORY_SHARE * rank.page_bytes / sum(page_bytes) * rank.total_bytes)
        step = step_bytes(config, architecture, limits, len(ranks), item_bytes, rank)
        return card_cache_bytes(config, rank.free_bytes, rank.total_bytes, step)

    def divide(limits: Limits) -> tuple[list[int], int, int]:
        """Each rank's bytes for pages, the state slots, and how many sequences can run."""
        rooms = [room_bytes(limits, rank) for rank in ranks]
        if not any(slot_bytes):
            return rooms, 0, limits.max_num_seqs
        slots, sequences = count_state_slots(config, limits, rooms, page_bytes, slot_bytes)
        left = [max(0, room - (slots + 1) * slot) for room, slot in zip(rooms, slot_bytes, strict=True)]
        return left, slots, sequences

    limits = fit_context(config, limits, lambda limits: divide(limits)[0], page_bytes)
    cache_bytes, num_state_slots, max_num_seqs = divide(limits)
    threshold = config.long_prefill_token_threshold
    return Capacity(
        max_model_len=limits.max_model_len,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=limits.max_num_batched_tokens,
        block_size=limits.block_size,
        num_pages=count_pages(config, limits, cache_bytes, page_bytes),
        num_state_slots=num_state_slots,
        vocab_size=architecture.vocab_size,
        max_chunk_beside_decodes=CHUNK_BESIDE_DECODES if threshold is None else threshold,
        max_loras=config.max_loras if config.enable_lora else 0,
        max_cpu_loras=(config.max_cpu_loras or config.max_loras) if config.enable_lora else 0,
    )


def choose_limits(config: EngineConfig, architecture: Architecture, card_bytes: int = 0) -> Limits:
    default_seqs, default_tokens, default_block_size = (32, 512, 32) if config.device == "cpu" else (256, 2048, 64)
    if card_bytes >= LARGE_CARD_BYTES:
        default_tokens = 8192
    max_model_len = config.max_model_len or architecture.max_context
    if max_model_len == AUTO_LENGTH:  # until the cache has been measured
        max_model_len = architecture.max_context
    if max_model_len > architecture.max_context:
        raise ConfigError(
            f"--max-model-len is {max_model_len:,}, and the model was made for {architecture.max_context:,} tokens. "
            "Lower it, or give the model a RoPE scaling or a higher max_position_embeddings with --hf-overrides."
        )
    if max_model_len < 2:
        raise ConfigError("A context of one token leaves no room for output. Raise --max-model-len to 2 or more.")
    max_tokens = config.max_num_batched_tokens or max(default_tokens, config.max_num_seqs or 0)
    max_seqs = config.max_num_seqs or min(default_seqs, max_tokens)
    if max_tokens < max_seqs:
        raise ConfigError(
            f"A step of {max_tokens} tokens cannot serve {max_seqs} sequences. "
            "Raise --max-num-batched-tokens or lower --max-num-seqs."
        )
    return Limits(max_model_len, max_seqs, max_tokens, config.block_size or default_block_size)


def fit_allocations(
    limits: Limits, architecture: Architecture, world_size: int, item_bytes: int, max_bytes: int
) -> Limits:
    """The limits with which no tensor of any rank is over `max_bytes`."""
    shards, hidden = architecture.shard(0, world_size).group, architecture.hidden_size
    tensors = (block.tensors(block.name, each) for block in architecture.blocks for each in shards)
    widest = max(matmul.height for each in tensors for matmul in each.matmuls)
    vocab_rows = max(len(each.aligned(architecture.vocab_size)) + 1 for each in shards)
    weight_bytes = max(widest, vocab_rows) * hidden * item_bytes
    if weight_bytes > max_bytes:
        narrower = ", or use --dtype float16" if item_bytes > 2 else ""
        raise ConfigError(
            f"One weight takes {weight_bytes / 2**30:.1f} GiB, and this card cannot allocate 4 GiB in one piece. "
            f"Raise --tensor-parallel-size{narrower}."
        )
    max_tokens = min(limits.max_num_batched_tokens, max_bytes // (widest * 4))  # some kernels widen to float32
    row_bytes = max(8 * architecture.vocab_size, 4 * (limits.max_model_len + 1))
    max_seqs = min(limits.max_num_seqs, max_tokens, max_bytes // row_bytes - 1)
    caches = (block.cache(each) for block in architecture.blocks_of(Attention) for each in shards)
    key_page_bytes = limits.block_size * max(each.num_kv_heads * each.head_size for each in caches) * item_bytes
    return replace(
        limits, max_num_batched_tokens=max_tokens, max_num_seqs=max_seqs, max_pages=max_bytes // key_page_bytes - 1
    )


def graph_buckets(max_num_seqs: int) -> tuple[int, ...]:
    largest = min(max_num_seqs, MAX_GRAPH_BUCKET)
    sizes = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, MAX_GRAPH_BUCKET, 32))
    return (*(size for size in sizes if size < largest), largest)


def working_bytes(architecture: Architecture, limits: Limits, world_size: int, item_bytes: int) -> int:
    """An upper bound on what a step needs besides weights and cache."""
    by_kind = groupby(architecture.blocks, type)
    per_token = 6 * architecture.hidden_size + sum(max(each.scratch(world_size) for each in own) for _, own in by_kind)
    logits = max(limits.max_num_seqs, SCORED_ROWS) * architecture.vocab_size * 4
    token_table = limits.max_num_seqs * limits.max_model_len * 4
    return limits.max_num_batched_tokens * per_token * item_bytes + LOGIT_COPIES * logits + token_table + SLACK_BYTES


def step_bytes(
    config: EngineConfig, architecture: Architecture, limits: Limits, world_size: int, item_bytes: int, rank: RankMemory
) -> int:
    """What a card keeps free for a step."""
    if rank.slot_bytes and rank.free_bytes is not None:  # only as many sequences can run as could have a state
        limits = replace(limits, max_num_seqs=min(limits.max_num_seqs, rank.free_bytes // rank.slot_bytes))
    dequantizing = DEQUANTIZING_BYTES if config.quantization or architecture.quantization_config else 0
    return working_bytes(architecture, limits, world_size, item_bytes) + dequantizing


def card_cache_bytes(config: EngineConfig, free_bytes: int, total_bytes: int, kept_bytes: int) -> int:
    """What is left for one rank's cache, from the card's memory as measured with the weights loaded."""
    allowed = config.gpu_memory_utilization * total_bytes - (total_bytes - free_bytes)
    return max(0, int(allowed / config.ranks_per_device) - kept_bytes)


def count_state_slots(
    config: EngineConfig, limits: Limits, cache_bytes: list[int], page_bytes: list[int], slot_bytes: list[int]
) -> tuple[int, int]:
    """The state slots, and how many sequences can run on them. The lists have an entry for each rank.

    States get half of the memory at most, unless --max-num-seqs asks for more. Beyond the fewest, they never
    get what one context needs.
    """
    context_pages = 1 + (config.num_gpu_blocks_override or pages_for(limits.max_model_len, limits.block_size))
    sequences = limits.max_num_seqs
    slots = STATE_SLOTS_A_SEQUENCE * sequences if config.enable_prefix_caching else sequences + 1
    fewest = min(slots, FEWEST_STATE_SLOTS)
    for room, page, slot in zip(cache_bytes, page_bytes, slot_bytes, strict=True):
        share = max(room // 2, (sequences + 2) * slot if config.max_num_seqs else 0)
        slots = min(slots, min(share, room - context_pages * page) // slot - 1)  # less the spare slot
    slots = max(fewest, slots)
    for_snapshots = slots // 4 if config.enable_prefix_caching and not config.max_num_seqs else 0
    return slots, min(sequences, slots - max(1, for_snapshots))


def fit_context(
    config: EngineConfig, limits: Limits, cache_bytes: Callable[[Limits], list[int]], page_bytes: list[int]
) -> Limits:
    """Under `--max-model-len auto`, with the longest context that every rank's cache holds.

    It is searched for, since a longer one needs a larger step, which leaves a smaller cache.
    """
    if config.max_model_len != AUTO_LENGTH:
        return limits

    def with_pages(pages: int) -> Limits:
        return replace(limits, max_model_len=min(limits.max_model_len, pages * limits.block_size))

    def is_too_many(pages: int) -> bool:
        rooms = zip(cache_bytes(with_pages(pages)), page_bytes, strict=True)
        return any(room < (pages + 1) * page for room, page in rooms)  # with the spare page

    wanted = pages_for(limits.max_model_len, limits.block_size)
    fitting = bisect_left(range(1, min(wanted, limits.max_pages or wanted) + 1), True, key=is_too_many)
    return with_pages(config.num_gpu_blocks_override or max(1, fitting))


def count_pages(config: EngineConfig, limits: Limits, cache_bytes: list[int], page_bytes: list[int]) -> int:
    """The pages that every rank has room for. The lists have an entry for each rank."""
    needed = pages_for(limits.max_model_len, limits.block_size)
    room, rank_page_bytes = min(zip(cache_bytes, page_bytes, strict=True), key=lambda rank: rank[0] // rank[1])
    fitting = max(0, room // rank_page_bytes - 1)  # less the spare page
    if limits.max_pages is not None:
        if max(needed, config.num_gpu_blocks_override or 0) > limits.max_pages:
            raise ConfigError(
                f"This card cannot allocate 4 GiB in one piece, which allows {limits.max_pages:,} pages. Keep "
                f"--num-gpu-blocks-override within that, and --max-model-len within "
                f"{limits.max_pages * limits.block_size:,}."
            )
        fitting = min(fitting, limits.max_pages)

    if (override := config.num_gpu_blocks_override) is not None:
        if override < needed:
            raise ConfigError(
                f"{limits.max_model_len:,} tokens need {needed:,} pages, and --num-gpu-blocks-override gives "
                f"{override:,}. Raise it, or lower --max-model-len to {override * limits.block_size:,}."
            )
        return override
    if fitting < needed:
        more = "raise --gpu-memory-utilization or --tensor-parallel-size"
        if config.kv_cache_memory_bytes:
            more = "raise --kv-cache-memory-bytes"
        elif config.device == "cpu":
            more = "set --num-gpu-blocks-override"
        shorter = f"Lower --max-model-len to {fitting * limits.block_size:,}" if fitting else "Use a smaller model"
        raise ConfigError(
            f"{limits.max_model_len:,} tokens need {needed * rank_page_bytes / 2**30:.2f} GiB of cache a rank, "
            f"and {room / 2**30:.2f} GiB is free for it. {shorter}, or {more}. A lower --max-num-seqs and "
            "--kv-cache-dtype fp8 also help."
        )
    return min(fitting, needed * limits.max_num_seqs) if config.device == "cpu" else fitting
