"""vLLM's flags and variables that are not settings here. Each gets a notice, or is refused with the way out. Pure.

A value is harmless if the answers that clients get are the same without it.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from xpuray.config.spellings import as_object, flag, truth_of
from xpuray_worker.config import ConfigError


@dataclass(frozen=True)
class Option:
    notice: str = ""  # why it makes no difference
    harmless: tuple[str, ...] | None = None  # None is any value
    refusal: str = ""  # the cause and the way out, for the other values
    takes: Literal["nothing", "value", "values"] = "value"
    harmless_keys: tuple[str, ...] = ()  # of a JSON value, if only some are


def _switch(notice: str) -> Option:
    return Option(notice, takes="nothing")


def _refused(refusal: str) -> Option:
    return Option(harmless=(), refusal=refusal)


def _off_only(refusal: str) -> Option:
    return Option("It is always off.", ("false",), refusal, "nothing")


_IMAGE_CACHE = "Processed images are kept in one cache of a fixed size."
_GRAPHS = "Nothing is compiled ahead. Decode steps replay as graphs unless --enforce-eager is given."
_DRAFTER = "The drafter follows the model's settings."
_ACCEPTANCE = "A draft token is accepted only if it is the one that the model picks."
_REQUEST_LOG = "Failed requests are logged, and the others only with --enable-log-requests."
_MASKS = "Structured output always uses llguidance."
_STATES = "Recurrent states are kept in float32, and --enable-prefix-caching covers them."
_ROPE = "It is part of the model's config. Give it as --hf-overrides '{{\"{}\": ...}}'."
_CLIENT_CERTIFICATES = "Ray Serve cannot check clients' certificates. Use --api-key, or a proxy in front that does."

OPTIONS: dict[str, Option] = {
    "distributed_executor_backend": Option(
        "Ray always places the ranks.",
        ("ray", "mp", "uni"),
        "xpuray starts its own ranks. Run it once, without torchrun and without this flag.",
    ),
    "worker_use_ray": _switch("Ray always places the ranks."),
    "enable_expert_parallel": _switch("Experts are split across the ranks of --tensor-parallel-size."),
    "disable_custom_all_reduce": _switch("--collective chooses the library that sums across ranks."),
    "api_server_count": Option("One process serves the API."),
    "disable_frontend_multiprocessing": _switch("One process serves the API."),
    "safetensors_load_strategy": Option("There is one way to read weights."),
    "attention_backend": Option("--kernels chooses the kernels."),
    "compilation_config": Option(_GRAPHS),
    "optimization_level": Option(_GRAPHS),
    "max_seq_len_to_capture": Option(_GRAPHS),
    "cudagraph_capture_sizes": Option(_GRAPHS, takes="values"),
    "max_cudagraph_capture_size": Option(_GRAPHS),
    "speculative_draft_tensor_parallel_size": Option(_DRAFTER),
    "speculative_max_model_len": Option(_DRAFTER),
    "speculative_disable_by_batch_size": Option("By default, the length of drafts follows their measured gain."),
    "speculative_disable_mqa_scorer": _switch("Drafts are verified in one way."),
    "spec_decoding_acceptance_method": Option(_ACCEPTANCE),
    "typical_acceptance_sampler_posterior_threshold": Option(_ACCEPTANCE),
    "typical_acceptance_sampler_posterior_alpha": Option(_ACCEPTANCE),
    "enable_chunked_prefill": _switch("A prompt longer than --max-num-batched-tokens always goes in chunks."),
    "disable_async_output_proc": _switch("--no-async-scheduling stops steps from overlapping."),
    "num_scheduler_steps": Option("Every step is scheduled by itself."),
    "use_v2_block_manager": _switch("There is one kind of cache."),
    "disable_hybrid_kv_cache_manager": _switch("There is one kind of cache."),
    "swap_space": Option("--kv-offloading-size sets the size of the cache in host memory."),
    "kv_offloading_backend": Option("There is one cache in host memory, which --kv-offloading-size sets."),
    "kv_transfer_config": _refused("There are no KV connectors. For a cache in host memory, use --kv-offloading-size."),
    "cpu_offload_gb": Option(
        "No weights are moved to host memory.",
        ("0", "0.0"),
        "Weights stay on the cards. Use --quantization, or raise --tensor-parallel-size or --pipeline-parallel-size.",
    ),
    "calculate_kv_scales": _off_only("The FP8 cache has no calibration. Leave it out, or use --kv-cache-dtype auto."),
    "disable_sliding_window": _switch(
        "A model's window is always applied, and changes nothing for contexts within it."
    ),
    "mamba_ssm_cache_dtype": Option(_STATES),
    "mamba_cache_dtype": Option(_STATES),
    "mamba_cache_mode": Option(_STATES),
    "mm_processor_cache_gb": Option(_IMAGE_CACHE),
    "mm_processor_cache_type": Option(_IMAGE_CACHE),
    "disable_mm_preprocessor_cache": _switch(_IMAGE_CACHE),
    "mm_encoder_tp_mode": Option("The vision tower is never split across ranks."),
    "skip_mm_profiling": _switch("Memory is always reserved for the vision tower's work."),
    "override_pooler_config": _refused("It has a new name. Give the same value as --pooler-config."),
    "rope_scaling": _refused(_ROPE.format("rope_scaling")),
    "rope_theta": _refused(_ROPE.format("rope_theta")),
    "tokenizer_mode": Option(
        "The model's Hugging Face tokenizer is used.",
        ("auto", "hf", "slow"),
        "Only Hugging Face tokenizers are read. Leave it out, and name one with --tokenizer if the model has none.",
    ),
    "hf_token": _refused("Hugging Face's token comes from the environment. Set HF_TOKEN."),
    "logprobs_mode": Option(
        "Logprobs are those of the model, before penalties and temperature.",
        ("raw_logprobs",),
        "Logprobs are those of the model, before penalties and temperature. Leave it out.",
    ),
    "enable_auto_tool_choice": _switch("Tool calls are always parsed."),
    "tool_parser_plugin": _refused("Plugins are not loaded. Choose a --tool-call-parser that is built in."),
    "enable_reasoning": _switch("Reasoning is split from content unless --reasoning-parser is none."),
    "guided_decoding_backend": Option(_MASKS),
    "structured_outputs_config": Option(
        _MASKS,
        refusal="Give --reasoning-parser by itself, and have clients send the rest in structured_outputs.",
        harmless_keys=("backend",),
    ),
    "chat_template_content_format": Option(
        "The chat template is given each message's text as a string.",
        ("auto", "string"),
        "The chat template is given each message's text as a string. Give --chat-template one that takes strings.",
    ),
    "response_role": Option(
        "Replies are always the assistant's.", ("assistant",), "Replies are always the assistant's. Leave it out."
    ),
    "enable_prompt_tokens_details": _switch("Usage always has prompt_tokens_details."),
    "enable_request_id_headers": _switch("Every answer has an X-Request-Id header."),
    "enable_force_include_usage": _off_only("Have clients send stream_options.include_usage."),
    "return_tokens_as_token_ids": _off_only("Have clients send return_tokens_as_token_ids in each request."),
    "disable_log_requests": _switch(_REQUEST_LOG),
    "max_log_len": Option("Prompts and replies are never logged."),
    "disable_uvicorn_access_log": _switch(_REQUEST_LOG),
    "uvicorn_log_level": Option(_REQUEST_LOG),
    "root_path": _refused("Routes are served from /. Have the proxy in front strip the prefix."),
    "middleware": _refused("Middleware is not loaded. Put it in a proxy in front."),
    "ssl_ca_certs": Option("Clients are not asked for certificates."),
    "ssl_cert_reqs": Option("Clients are not asked for certificates.", ("0",), _CLIENT_CERTIFICATES),
}
SHORT_OPTIONS = {
    "enable_expert_parallel": "-ep",
    "compilation_config": "-cc",
    "optimization_level": "-O",
}

KEY_VARIABLE = "VLLM_API_KEY"
PARTITION_VARIABLE = "VLLM_PP_LAYER_PARTITION"
_HONOURED = (KEY_VARIABLE, PARTITION_VARIABLE)
_QUANTIZING = "--quantization needs no library, and works on one tensor at a time."
NOTICES = {
    "VLLM_LOGGING_LEVEL": "The log has one level.",
    "VLLM_WORKER_MULTIPROC_METHOD": "Ray starts the ranks.",
    "VLLM_TARGET_DEVICE": "--device chooses the device.",
    "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "To pass the model's limit, raise it with --hf-overrides.",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "--runtime-lora-dir lets clients load adapters.",
    "VLLM_ENGINE_READY_TIMEOUT_S": "Start-up may take as long as it makes progress.",
    "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "Each step's deadline follows from its size.",
    "VLLM_HOST_IP": "Ranks use the address of their Ray node.",
    "VLLM_CACHE_ROOT": "Kernel timings are kept under XDG_CACHE_HOME.",
    "VLLM_RAISE_ON_LOGIT_NANS": "Logits that are not finite always end their request with an error.",
    "VLLM_XPU_ENABLE_XPU_GRAPH": "Graphs are used if they pass the self-check, unless --enforce-eager is given.",
    "VLLM_USE_V1": "There is one engine.",
    "VLLM_ATTENTION_BACKEND": "--kernels chooses the kernels.",
    "VLLM_SLEEP_WHEN_IDLE": "Idle ranks always sleep.",
    "VLLM_OFFLOAD_WEIGHTS_BEFORE_QUANT": _QUANTIZING,
    "VLLM_QUANTIZE_Q40_LIB": _QUANTIZING,
}
REFUSALS = {
    "VLLM_USE_MODELSCOPE": "Names are looked up on Hugging Face. Download the model and name its folder, or unset it.",
    "VLLM_BATCH_INVARIANT": "Rounding may depend on the batch. Unset it, and use --max-num-seqs 1 if that matters.",
}


def judge_option(name: str, value: object) -> str | None:
    """The notice, or None for an option that is null. Raises a `ConfigError` that leaves the value out of it."""
    if value is None:
        return None
    option = OPTIONS[name]
    text = str(truth_of(name, value) if option.takes == "nothing" else value).strip().lower()
    if option.harmless is not None and text not in option.harmless:
        only = f" other than {' or '.join(option.harmless)}" if option.harmless and option.takes != "nothing" else ""
        raise ConfigError(f"{flag(name)}{only} is not supported. {option.refusal}")
    if option.harmless_keys and not _has_only(value, option.harmless_keys):
        raise ConfigError(f"{flag(name)} may hold only {' and '.join(option.harmless_keys)}. {option.refusal}")
    is_negated = option.takes == "nothing" and text == "false"
    return f"{flag('no_' + name if is_negated else name)} has no effect. {option.notice}"


def judge_variables(environ: Mapping[str, str], *, model_is_folder: bool) -> list[str]:
    """The notices, which name no value. Raises a `ConfigError`."""
    notices, others = [], []
    for name in sorted(name for name in environ if name.startswith("VLLM_") and name not in _HONOURED):
        is_on = environ[name].strip().lower() not in ("", "0", "false")
        if name in REFUSALS and is_on and not (name == "VLLM_USE_MODELSCOPE" and model_is_folder):
            raise ConfigError(f"{name} is not supported. {REFUSALS[name]}")
        if name in NOTICES:
            notices.append(f"{name} has no effect. {NOTICES[name]}")
        else:
            others.append(name)
    if others:
        notices.append(f"{', '.join(others)} {'has' if len(others) == 1 else 'have'} no effect.")
    return notices


def read_partition(environ: Mapping[str, str], num_stages: int) -> tuple[int, ...] | None:
    """Each stage's number of layers, if the operator has chosen them for a pipeline. Raises a `ConfigError`."""
    if num_stages == 1 or not (text := environ.get(PARTITION_VARIABLE, "").strip()):
        return None
    entries = [entry.strip() for entry in text.split(",")]
    if not all(re.fullmatch("[0-9]{1,9}", entry) and int(entry) for entry in entries):
        raise ConfigError(
            f"{PARTITION_VARIABLE}={text!r} cannot be used. Give each stage's number of layers, "
            "at least 1, as in 36,28. Or unset it."
        )
    if len(entries) != num_stages:
        raise ConfigError(
            f"{PARTITION_VARIABLE}={','.join(entries)} does not suit --pipeline-parallel-size {num_stages}. "
            f"Give {num_stages} numbers, one for each stage, or unset it."
        )
    return tuple(map(int, entries))


def _has_only(value: object, keys: tuple[str, ...]) -> bool:
    try:
        whole = as_object(value)
    except ValueError:
        return False
    return isinstance(whole, dict) and set(whole) <= set(keys)
