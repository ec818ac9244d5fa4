"""The settings that the engine reads. Measured values, such as the page count, are results and not settings."""

from typing import Any, Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, InstanceOf, NonNegativeInt

from xpuray_worker.protocol.messages import Capacity

DeviceKind = Literal["xpu", "cuda", "cpu"]
DTypeName = Literal["float32", "float16", "bfloat16"]
KernelChoice = Literal["auto", "reference", "triton", "ipex", "vllm-xpu"]
CollectiveChoice = Literal["auto", "xccl", "ccl", "oneccl", "nccl", "gloo"]

AUTO_LENGTH = -1  # as max_model_len: the most that the cache holds
MAX_DRAFTS = 31  # for one sequence in one step
MAX_IMAGES = 999  # in one prompt, by default


class ConfigError(ValueError):
    """The settings or the model cannot work. Trying again will not help, and the message says what will."""


class SpeculativeConfig(BaseModel):
    """vLLM's keys. None leaves a choice to the engine."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True)

    method: Literal["auto", "none", "mtp", "ngram", "suffix", "draft_model", "dflash", "eagle3"] = "auto"
    num_speculative_tokens: int | None = Field(default=None, ge=1, le=MAX_DRAFTS)
    model: str | None = Field(default=None, min_length=1)  # the drafter's checkpoint
    revision: str | None = None
    quantization: str | None = None
    draft_lm_head_quantization: Literal["int4", "none"] | None = None
    prompt_lookup_min: int | None = Field(default=None, ge=1)
    prompt_lookup_max: int | None = Field(default=None, ge=1)
    suffix_decoding_max_tree_depth: int | None = Field(default=None, ge=1)

    def without_drafter(self) -> "SpeculativeConfig":
        """What to run where no trained drafter does. A length that was chosen for one does not suit text matches."""
        return self if self.model is None and self.method != "mtp" else SpeculativeConfig()


class PoolerConfig(BaseModel):
    """vLLM's keys. None leaves a choice to the checkpoint."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    pooling_type: Literal["CLS", "MEAN", "LAST"] | None = Field(
        default=None, validation_alias=AliasChoices("pooling_type", "seq_pooling_type")
    )
    # Whether a vector is normalized, or a score goes through its activation.
    use_activation: bool | None = Field(
        default=None, validation_alias=AliasChoices("use_activation", "normalize", "activation", "softmax")
    )
    dimensions: int | None = Field(default=None, gt=0)  # for requests that name none


class EngineSettings(BaseModel):
    """None, or "auto", leaves a choice to the engine. A field's docstring is its help text."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, defer_build=True)

    model: str = Field(min_length=1)
    """A Hugging Face model name, or a folder with the model's config and safetensors files."""
    revision: str | None = None
    """The model's branch, tag or commit on Hugging Face."""
    download_dir: str | None = Field(default=None, min_length=1)
    """The folder for downloaded models. By default, Hugging Face's cache (`HF_HUB_CACHE`)."""
    tokenizer: str | None = None
    """The name or folder of a tokenizer to use instead of the model's."""
    skip_tokenizer_init: bool = False
    """Load no tokenizer. Prompts and outputs are then token ids."""
    trust_remote_code: bool = False
    """Let the tokenizer run code from the model's repository. Model code is never run."""
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    """How weights are loaded. `dummy` uses random weights, for benchmarks."""
    hf_overrides: dict[str, Any] = Field(default_factory=dict)
    """Values that replace those in the model's config.json, as JSON."""
    runner: Literal["auto", "generate", "pooling"] = "auto"
    """Whether the model generates text, or gives [embeddings or scores](embeddings.md). By default, detected from the
    checkpoint."""
    convert: Literal["auto", "none", "embed", "classify"] = "auto"
    """Use a text model for embeddings (`embed`) or for scores (`classify`)."""
    task: Literal["auto", "generate", "embed", "embedding", "classify", "score"] = "auto"
    """The older flag for `--runner` and `--convert` together."""
    pooler_config: PoolerConfig = PoolerConfig()
    """How embeddings and scores are made, as JSON: `pooling_type` (`CLS`, `MEAN` or `LAST`), `use_activation` (or
    `normalize`) and `dimensions`. By default, as the checkpoint says."""
    dtype: Literal["auto", DTypeName] = "auto"
    """The data type for computing. `auto` is float32 on the CPU, and on a GPU the checkpoint's 16-bit type if the GPU
    supports it."""
    quantization: str | None = None
    """`fp8` or `sym_int4` quantizes a 16-bit checkpoint while it loads. A quantized checkpoint needs no flag."""
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    """The data type of the KV cache. `fp8` (E4M3) takes half the memory of 16 bits. `fp8_e4m3` and `fp8_e5m2` both run
    as `fp8`."""
    kernels: KernelChoice = "auto"
    """The kernel backend. `auto` checks and times the installed ones."""
    collective: CollectiveChoice = "auto"
    """The library for communication between ranks."""
    pipeline_parallel_size: int = Field(default=1, gt=0, le=1024)
    """How many stages the model's layers are split into. Each stage has `--tensor-parallel-size` ranks."""
    ranks_per_device: int = Field(default=1, gt=0)
    """How many ranks share one GPU. For testing."""
    max_model_len: int | None = Field(default=None, ge=AUTO_LENGTH)
    """The maximum number of tokens in a prompt and its output together. By default, the model's limit. `auto` or `-1`
    lowers that to what fits in the KV cache."""
    max_num_seqs: int | None = Field(default=None, gt=0)
    """The maximum number of sequences that run at once. By default, 256 on a GPU and 32 on the CPU."""
    max_num_batched_tokens: int | None = Field(default=None, gt=0)
    """The maximum number of tokens in one step. Longer prompts are split into chunks. By default, 512 on the CPU, 2,048
    on a GPU, and 8,192 on a GPU with 70 GiB or more. It is lower where a step would take over 1 GB in the layers with a
    window."""
    long_prefill_token_threshold: int | None = Field(default=None, ge=0)
    """The largest chunk of one prompt, in tokens, while other requests are generating. By default, 1,024. 0 means no
    limit."""
    block_size: Literal[8, 16, 32, 64, 128, 256] | None = None
    """The number of tokens in a KV cache page. By default, 64 on a GPU and 32 on the CPU."""
    gpu_memory_utilization: float = Field(default=0.9, gt=0, le=1)
    """The fraction of each GPU's memory to use for weights, activations and the KV cache."""
    kv_cache_memory_bytes: int | None = Field(default=None, gt=0)
    """The size of each rank's KV cache, such as `24GB`. By default, it follows from `--gpu-memory-utilization`."""
    num_gpu_blocks_override: int | None = Field(default=None, gt=0)
    """The number of KV cache pages. By default, it follows from the free memory."""
    enable_prefix_caching: bool = True
    """Reuse the KV cache when a prompt starts like an earlier one."""
    kv_offloading_size: float | None = Field(default=None, ge=0, le=2**20)
    """GiB of host memory for a replica's ranks together, which keeps the prefix cache when the GPU is full or the
    workers restart. 0 is none. By default, a quarter of the free memory for all replicas on a GPU, and 0 on the CPU."""
    speculative_config: SpeculativeConfig = SpeculativeConfig()
    """Speculative decoding, as JSON with vLLM's keys. The default `method` is `auto`, and `none` switches it off."""
    enforce_eager: bool = False
    """Run every step without graphs."""
    async_scheduling: bool = True
    """Start the next step before the last step's result is read."""
    overlap_collectives: bool = True
    """In prefill, compute half of a chunk during the other half's all-reduce, if that is timed to be faster."""
    enable_lora: bool = False
    """Serve LoRA adapters as well as the base model."""
    max_loras: int = Field(default=1, ge=1, le=256)
    """The maximum number of adapters in one batch. GPU memory is reserved for each."""
    max_lora_rank: int = Field(default=16, ge=1, le=512)
    """The highest rank that an adapter may have. A higher one reserves more memory."""
    max_cpu_loras: int | None = Field(default=None, gt=0)
    """How many adapters each rank keeps in host memory. The default and the minimum is `--max-loras`."""
    language_model_only: bool = False
    """Leave the model's vision tower out, and refuse images."""
    limit_mm_per_prompt: dict[str, NonNegativeInt] = Field(default_factory=dict)
    """The maximum number of images in one prompt, as `{"image": 4}`. By default, 999. With 0, the vision tower is left
    out. Audio and video are always refused."""
    mm_processor_kwargs: dict[str, Any] = Field(default_factory=dict)
    """How large [images](images.md) are, as JSON: `min_pixels` and `max_pixels` for Qwen, `max_soft_tokens` for Gemma.
    By default, Qwen's have up to 2,048 tokens, and Gemma's as the checkpoint says."""

    @property
    def max_pixels(self) -> int | None:
        """Of one image, for Qwen."""
        return self.mm_processor_kwargs.get("max_pixels")

    @property
    def max_soft_tokens(self) -> int | None:
        """Of one image, for Gemma."""
        return self.mm_processor_kwargs.get("max_soft_tokens")

    @property
    def max_images(self) -> int:
        """In one prompt. With 0, no vision tower is loaded."""
        return 0 if self.language_model_only else self.limit_mm_per_prompt.get("image", MAX_IMAGES)

    def replace(self, **changes: Any) -> Self:
        """A copy with these values, which are not checked."""
        if unknown := changes.keys() - type(self).model_fields.keys():
            raise TypeError(f"{type(self).__name__} has no field {', '.join(unknown)}")
        return self.model_copy(update=changes)


class EngineConfig(EngineSettings):
    """For a group of ranks whose device has been chosen."""

    device: DeviceKind = "cpu"
    layer_partition: tuple[int, ...] | None = None  # each stage's number of layers, if the operator has chosen them
    memory_share_bytes: int | None = None  # what one rank may use of a card that it shares with other models


class RestartConfig(EngineConfig):
    """For a group that follows one that has served."""

    earlier: InstanceOf[Capacity]  # of the first group
