"""What an encoder can be asked for, how large its steps are, and the memory that it needs."""

from xpuray_worker.config import AUTO_LENGTH, ConfigError, EngineConfig, EngineSettings
from xpuray_worker.models.encoder import Encoder
from xpuray_worker.models.pooling import Pooler
from xpuray_worker.protocol.messages import Capacity

_CPU_STEP = 256, 2048  # inputs and tokens
_CARD_STEP = 1024, 16384
_SLACK_BYTES = 256 << 20  # library workspaces, fragmentation, and the self-check's layer in float32


def check_encoder_config(config: EngineSettings, world_size: int = 1) -> None:
    """Refuses the settings that only a generating model has."""
    if world_size > 1 or config.pipeline_parallel_size > 1:
        flag = "--pipeline-parallel-size" if config.pipeline_parallel_size > 1 else "--tensor-parallel-size"
        raise ConfigError(f"An encoder runs on one rank. Leave out {flag}, and use --data-parallel-size for more GPUs.")
    if config.enable_lora:
        raise ConfigError("An encoder takes no LoRA adapters. Merge the adapter into it, and leave out --enable-lora.")
    if config.quantization:
        raise ConfigError("An encoder is not quantized. Leave out --quantization.")
    if config.speculative_config.method not in ("auto", "none") or config.speculative_config.model:
        raise ConfigError("An encoder generates no tokens. Leave out --speculative-config.")


def encoder_capacity(config: EngineConfig, encoder: Encoder, pooler: Pooler) -> Capacity:
    """By default the context is the length that the checkpoint asks for, which may be less than its positions."""
    max_model_len = config.max_model_len
    if not max_model_len or max_model_len == AUTO_LENGTH:
        max_model_len = min(pooler.max_length or encoder.max_positions, encoder.max_positions)
    if max_model_len > encoder.max_positions:
        raise ConfigError(
            f"--max-model-len is {max_model_len:,}, and the model has {encoder.max_positions:,} positions. Lower it."
        )
    num_seqs, num_tokens = _CPU_STEP if config.device == "cpu" else _CARD_STEP
    return Capacity(
        max_model_len=max_model_len,
        max_num_seqs=config.max_num_seqs or num_seqs,
        max_num_batched_tokens=config.max_num_batched_tokens or num_tokens,
        block_size=1,
        num_pages=0,
        vocab_size=encoder.vocab_size,
        pooled_size=pooler.size,
    )


def largest_step(capacity: Capacity) -> int:
    """In tokens. An input that is longer than a step's budget has a step to itself."""
    budget = min(capacity.max_num_batched_tokens, capacity.max_num_seqs * capacity.max_model_len)
    return max(budget, capacity.max_model_len)


def encoder_working_bytes(encoder: Encoder, capacity: Capacity, item_bytes: int) -> int:
    """An upper bound on what a rank needs besides its weights and the driver's own memory."""
    return encoder.step_bytes(largest_step(capacity), item_bytes) + _SLACK_BYTES
