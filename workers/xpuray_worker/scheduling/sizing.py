"""How large a step can be, and the memory that it leaves for the cache. Pure."""

from dataclasses import dataclass, replace
from itertools import groupby

from xpuray_worker.config import AUTO_LENGTH, ConfigError, EngineConfig
from xpuray_worker.models import Architecture
from xpuray_worker.models.blocks import Attention
from xpuray_worker.models.split import Part, Split
from xpuray_worker.scheduling.copies import STAGING_BYTES

SCORED_ROWS = 128  # prompt logprobs are computed this many positions at a time
LOGIT_COPIES = 6  # in float32, while a step samples
SLACK_BYTES = 512 << 20  # graphs, split attention's partial results, library workspaces, fragmentation
# An allowance for what a rank holds on its card before any weight: the driver's context, kernels and collectives.
# An H200 holds 0.67 GiB with no collective. For Intel's driver and for collectives it has not been measured.
RUNTIME_BYTES = 768 << 20
MAX_GRAPH_BUCKET = 512
LARGE_CARD_BYTES = 70 << 30  # such a card is also fast enough to take a burst of prompts in large steps
DEQUANTIZING_BYTES = 512 << 20  # a large product unpacks a quantized weight in pieces
_WINDOW_STEP_BYTES = 10**9
_SMALLEST_DEFAULT_STEP = 1152  # Gemma 4's largest image has 1,120 tokens, and is not cut


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    max_allocation_bytes: int | None = None  # where the card has such a limit


def choose_limits(config: EngineConfig, architecture: Architecture, card_bytes: int = 0) -> Limits:
    default_seqs, default_tokens, default_block_size = (32, 512, 32) if config.device == "cpu" else (256, 2048, 64)
    if card_bytes >= LARGE_CARD_BYTES:
        default_tokens = 8192
    default_tokens = min(default_tokens, _step_for_windows(architecture))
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


def _step_for_windows(architecture: Architecture) -> int:
    """A window's layer also holds all of a step's tokens, in 16 bits here, and Gemma-4-31B's take 0.8 MB for each."""
    windowed = [block for block in architecture.blocks.elements() if isinstance(block, Attention) and block.window]
    token_bytes = sum(4 * block.num_kv_heads * block.head_size for block in windowed)
    return max(_SMALLEST_DEFAULT_STEP, _WINDOW_STEP_BYTES // max(1, token_bytes) // 128 * 128)


def fit_allocations(
    limits: Limits, architecture: Architecture, split: Split, item_bytes: int, max_bytes: int
) -> Limits:
    """The limits with which no tensor of any rank is over `max_bytes`."""
    shards, hidden = {part.shard for part in split}, architecture.hidden_size
    tensors = (block.tensors(block.name, each) for block in architecture.blocks for each in shards)
    widest = max(matmul.height for each in tensors for matmul in each.matmuls)
    vocab_rows = max(len(part.shard.aligned(architecture.vocab_size)) + 1 for part in split if part.is_last)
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
    return replace(limits, max_num_batched_tokens=max_tokens, max_num_seqs=max_seqs, max_allocation_bytes=max_bytes)


def graph_buckets(max_num_seqs: int) -> tuple[int, ...]:
    largest = min(max_num_seqs, MAX_GRAPH_BUCKET)
    sizes = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, MAX_GRAPH_BUCKET, 32))
    return (*(size for size in sizes if size < largest), largest)


def working_bytes(architecture: Architecture, limits: Limits, part: Part, item_bytes: int) -> int:
    """An upper bound on what a step needs besides weights and cache."""
    by_kind = groupby(architecture.blocks, type)
    per_token = 6 * architecture.hidden_size + sum(max(each.scratch(part.shard) for each in own) for _, own in by_kind)
    if len(part.layers) < architecture.num_layers:
        per_token += architecture.hidden_size  # the input from the stage before
    has_logits = part.is_last and not architecture.pooler
    logits = has_logits * max(limits.max_num_seqs, SCORED_ROWS) * architecture.vocab_size * 4
    token_table = limits.max_num_seqs * limits.max_model_len * 4
    fixed = token_table + SLACK_BYTES
    return limits.max_num_batched_tokens * per_token * item_bytes + LOGIT_COPIES * logits + fixed


def step_bytes(config: EngineConfig, architecture: Architecture, limits: Limits, part: Part, item_bytes: int) -> int:
    """What a card keeps free for a step, and for the copies to host memory beside it."""
    dequantizing = DEQUANTIZING_BYTES if config.quantization or architecture.quantization_config else 0
    has_host_cache = bool(config.kv_offloading_size) if architecture.pooler else config.kv_offloading_size != 0
    staging = STAGING_BYTES if config.enable_prefix_caching and has_host_cache else 0
    return working_bytes(architecture, limits, part, item_bytes) + dequantizing + staging


def card_cache_bytes(config: EngineConfig, free_bytes: int, total_bytes: int, kept_bytes: int) -> int:
    """What is left for one rank's cache, from the card's memory as measured with the weights loaded."""
    allowed = config.gpu_memory_utilization * total_bytes - (total_bytes - free_bytes)
    return max(0, int(allowed / config.ranks_per_device) - kept_bytes)
