"""The settings. Flags, YAML keys, Serve arguments, `LLM` keywords and docs/settings.md all follow from these classes.

Those that the engine reads are in `xpuray_worker.config`. A field's docstring is its help text.
"""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from xpuray.config import spellings
from xpuray.config.setting_errors import explain_unknown, explain_value, placed
from xpuray.config.speculation import KEY_FLAGS, SETTING, read_speculation
from xpuray.config.spellings import flag
from xpuray.config.vllm_options import (
    KEY_VARIABLE,
    OPTIONS,
    PARTITION_VARIABLE,
    judge_option,
    judge_variables,
    read_partition,
)
from xpuray.errors import RequestError
from xpuray_worker.config import ConfigError, DeviceKind, EngineConfig, EngineSettings
from xpuray_worker.models.quantization import spell_out_method

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_REPLICAS = 64
OTHER_NAMES = {"quantization": "load_in_low_bit"}

ToolParser = Literal["hermes", "qwen3_xml", "qwen3_coder", "llama3_json", "mistral", "gemma4", "openai"]
ReasoningParser = Literal["qwen3", "deepseek_r1", "mistral", "gemma4", "openai_gptoss", "none"]
Texts = Annotated[tuple[str, ...], BeforeValidator(spellings.as_list)]

_IMAGE_SIZES = ("min_pixels", "max_pixels", "max_soft_tokens")
_SOFT_TOKENS = (70, 140, 280, 560, 1120)  # what Gemma was trained on
_CORS_ONLY = ("allowed_methods", "allowed_headers", "allow_credentials")
_LORA_ONLY = ("lora_modules", "max_loras", "max_lora_rank", "max_cpu_loras", "runtime_lora_dir")
# What a typed value goes through before it is checked: by the setting's name, or else by its type.
_SPELLINGS: dict[object, Callable[[object], object]] = {
    "dtype": spellings.as_dtype,
    "kv_cache_dtype": spellings.as_dtype,
    "max_model_len": spellings.as_length,
    "block_size": spellings.as_count,
    "kv_cache_memory_bytes": spellings.as_bytes,
    "cpu_memory_limit": spellings.as_bytes,
    "limit_mm_per_prompt": spellings.as_counts,
    "pooler_config": spellings.as_object,
    int: spellings.as_count,
    int | None: spellings.as_count,
    float: spellings.as_real,
    float | None: spellings.as_real,
    dict[str, Any]: spellings.as_object,
}

logger = logging.getLogger(__name__)


def _key_from_environment() -> list[str]:
    return [key] if (key := os.environ.get(KEY_VARIABLE, "").strip()) else []


class LoraModule(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str = Field(min_length=1, max_length=256, pattern=r"^\P{C}*$")
    path: str = Field(min_length=1)
    base_model_name: str | None = None

    @classmethod
    def requested(cls, name: str, path: str, base_model_name: str | None) -> "LoraModule":
        try:
            return cls(name=name, path=path, base_model_name=base_model_name)
        except ValidationError:
            message = "An adapter needs a lora_path, and a lora_name of 1 to 256 printable characters."
            raise RequestError(message, "lora_name") from None


class ServerSettings(BaseModel):
    """Those that mean nothing to `LLM`."""

    model_config = EngineSettings.model_config

    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = Field(default=8000, ge=1, le=65535)
    """The port to listen on."""
    served_model_name: Annotated[tuple[str, ...], BeforeValidator(spellings.as_names)] = ()
    """The names that clients may send as `model`. By default, the value of `--model`."""
    api_key: Annotated[tuple[SecretStr, ...], BeforeValidator(spellings.as_keys)] = Field(
        default_factory=_key_from_environment, validate_default=True
    )
    """Clients must send one of these keys. By default, `VLLM_API_KEY` if it is set. Keys do not share the prefix
    cache."""
    allow_unauthenticated: bool = False
    """Allow listening on a network address with no API key. Without this, `serve run` refuses and `xpuray serve`
    warns."""
    allowed_hosts: Annotated[Texts, AfterValidator(spellings.as_host_names)] = ()
    """More host names that a server on loopback with no API key accepts, such as a reverse proxy's. `*` allows all."""
    ssl_certfile: str | None = Field(default=None, min_length=1)
    """Serve HTTPS with this PEM certificate chain."""
    ssl_keyfile: str | None = Field(default=None, min_length=1)
    """The certificate's private key, if it is in a separate file."""
    allowed_origins: Texts = ()
    """The origins of web pages that may call the API (CORS). By default, none."""
    allowed_methods: Texts = ("*",)
    """The HTTP methods that CORS allows."""
    allowed_headers: Texts = ("*",)
    """The request headers that CORS allows."""
    allow_credentials: bool = False
    """Allow cookies in CORS requests."""
    max_num_queued_seqs: int = Field(default=4096, ge=0)
    """The maximum number of sequences that wait to run. Further requests get a 429."""
    runtime_lora_dir: str | None = Field(default=None, min_length=1)
    """Let clients load and unload adapters that are inside this folder."""
    shutdown_timeout: float = Field(default=20, ge=0, le=86_400)
    """How many seconds open requests get to finish after SIGTERM or Ctrl-C."""
    cpu_memory_limit: int | None = Field(default=None, gt=0)
    """How much of a host's memory the models in a `models` list may have together on its CPU, such as `16GB`. By
    default, three quarters of it."""
    enable_log_requests: bool = False
    """Log every request, not only failed ones. Prompts and replies are never logged."""


SERVER_ONLY = tuple(ServerSettings.model_fields)


class Settings(ServerSettings, EngineSettings):
    model_config = ConfigDict(allow_inf_nan=False, hide_input_in_errors=True)

    device: Literal["auto", DeviceKind] = "auto"
    """Where the model runs. `auto` prefers Intel GPUs, then NVIDIA GPUs, then the CPU."""
    tensor_parallel_size: int = Field(default=1, gt=0, le=1024)
    """How many ranks each layer is split across. Any number up to the model's query heads works."""
    data_parallel_size: int = Field(default=1, gt=0, le=MAX_REPLICAS)
    """How many replicas of the model serve requests. Each needs its own GPUs: `--tensor-parallel-size` times
    `--pipeline-parallel-size`."""
    device_visibility: Literal["isolated", "group"] = "isolated"
    """Whether a rank sees only its own GPU, or all of its replica's GPUs on that host."""
    max_restarts: int = Field(default=8, ge=0)
    """How many times in a row the workers are restarted after a fault. The count drops by one for every 30 s of
    serving."""
    incident_log: str | None = None
    """The file that incidents are appended to. By default, `~/.local/state/xpuray/incidents.jsonl`."""
    disable_log_stats: bool = False
    """Do not log the throughput every ten seconds."""
    scheduling_policy: Literal["fcfs", "priority"] = "fcfs"
    """Whether the server starts waiting requests in order of arrival, or by their `priority` field."""
    generation_config: str = Field(default="auto", min_length=1)
    """Where sampling defaults come from: `auto` for the model's generation_config.json, `vllm` for neutral values, or a
    folder with such a file."""
    override_generation_config: dict[str, Any] = Field(default_factory=dict)
    """Sampling defaults that override `--generation-config`, as JSON. A `max_new_tokens` given here, or in that flag's
    folder, limits every request."""
    max_logprobs: int = Field(default=20, ge=0, le=1000)
    """The maximum number of logprobs that a request may ask for at each position."""
    seed: int | None = Field(default=None, ge=0)
    """The seed for requests that have none. Results repeat if the requests arrive in the same order."""
    chat_template: str | None = None
    """A Jinja chat template, or a file with one, to use instead of the model's."""
    default_chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Variables for the chat template, as JSON. A request's `chat_template_kwargs` override them."""
    tool_call_parser: ToolParser | None = None
    """The format of the model's tool calls. By default, detected from the chat template."""
    reasoning_parser: ReasoningParser | None = None
    """The format of the model's reasoning. By default, detected from the chat template."""
    lora_modules: Annotated[tuple[LoraModule, ...], BeforeValidator(spellings.as_lora_modules)] = ()
    """Adapters to load. Write each as `NAME=PATH`, with a folder or a Hugging Face name, or as JSON with `name`, `path`
    and `base_model_name`."""
    allowed_media_domains: Annotated[Texts, AfterValidator(spellings.as_host_names)] = ()
    """The hosts from which images may be fetched by URL. `*` allows all. By default, none."""
    allowed_local_media_path: str | None = None
    """The folder from which images may be read by `file://` URL. By default, none."""

    _fallbacks: tuple[str, ...] = ()
    _layer_partition: tuple[int, ...] | None = None

    @field_validator("*", mode="before")
    @classmethod
    def _read_as_typed(cls, value: object, info: ValidationInfo) -> object:
        field = cls.model_fields[str(info.field_name)]
        if field.default is None and isinstance(value, str) and value == "None":
            return None  # as in vLLM, `--quantization None` is the same as leaving it out
        read = _SPELLINGS.get(info.field_name) or _SPELLINGS.get(field.annotation)
        return read(value) if read else value

    @field_validator("quantization")
    @classmethod
    def _spell_out(cls, method: str | None) -> str | None:
        return None if method is None else spell_out_method(method)

    @field_validator("mm_processor_kwargs")
    @classmethod
    def _check_image_sizes(cls, given: dict[str, Any]) -> dict[str, Any]:
        for name in _IMAGE_SIZES:
            if given.get(name) is not None and (type(given[name]) is not int or given[name] < 1):
                raise ValueError(f"{name} must be a whole number above 0")
        if given.get("max_soft_tokens") not in (None, *_SOFT_TOKENS):
            raise ValueError(f"max_soft_tokens must be one of {', '.join(map(str, _SOFT_TOKENS))}")
        return given

    @field_validator("download_dir", "allowed_local_media_path")
    @classmethod
    def _make_absolute(cls, folder: str | None) -> str | None:
        """Ray's processes may have another working directory."""
        return folder and os.path.abspath(os.path.expanduser(folder))

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.served_model_name or (self.model,)

    @property
    def world_size(self) -> int:
        """The ranks of one replica."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def size_flags(self) -> str:
        """Those that an operator would lower to have fewer ranks."""
        names = [name for name in ("tensor_parallel_size", "pipeline_parallel_size") if getattr(self, name) > 1]
        return " or ".join(map(flag, names or ["tensor_parallel_size"]))

    @property
    def fallbacks(self) -> tuple[str, ...]:
        """A sentence for each thing that was asked for and is given in a lesser way."""
        return self._fallbacks

    def engine_config(self, device: DeviceKind) -> EngineConfig:
        shared = {name: getattr(self, name) for name in EngineSettings.model_fields}
        return EngineConfig(**shared, device=device, layer_partition=self._layer_partition)


def spell_keys(values: Mapping[Any, Any], places: Mapping[str, str] | None = None) -> dict[str, Any]:
    """By the names of the fields."""
    named: dict[str, Any] = {}
    for key, value in values.items():
        if named.setdefault(name := spellings.field_name(key), value) is not value:
            raise ConfigError(f"{name} is given twice, with dashes and with underscores. Give it once.")
    for name, other in OTHER_NAMES.items():
        if (value := named.pop(other, None)) is not None:
            if named.get(name) not in (None, value):
                message = f"{flag(other)} is another name for {flag(name)}, and they differ. Give one of them."
                raise ConfigError(placed({other: message}, places))
            named[name] = value
    return named


def parse_settings(
    values: Mapping[str, Any], places: Mapping[str, str] | None = None, environ: Mapping[str, str] = os.environ
) -> Settings:
    """Raises a `ConfigError` that names each key at fault, with its place in a file if `places` has one.

    Logs a notice for each of vLLM's options and variables that has no effect.
    """
    named = spell_keys(values, places)
    notices, problems = [], {}
    for name in [name for name in named if name in OPTIONS]:
        try:
            notices.append(judge_option(name, named.pop(name)))
        except ConfigError as refusal:
            problems[name] = str(refusal)
    fallbacks: list[str] = []
    if speculative := {name: named.pop(name) for name in (SETTING, *KEY_FLAGS) if name in named}:
        try:
            named[SETTING], ignored, fallbacks = read_speculation(speculative)
            notices += [*ignored, *fallbacks]
        except ConfigError as refusal:
            problems[next(iter(speculative))] = str(refusal)
    try:
        settings = Settings(**named)
    except ValidationError as error:
        reasons: dict[str, list[str]] = {}
        for detail in error.errors():
            reasons.setdefault(str(detail["loc"][0]), []).append(detail["msg"])
        problems |= {name: _explain(name, why, named) for name, why in reasons.items()}
    if problems := problems or dict(_conflicts(settings)):
        raise ConfigError(placed(problems, places))
    settings._fallbacks = tuple(fallbacks)
    settings._layer_partition = read_partition(environ, settings.pipeline_parallel_size)
    if settings.pipeline_parallel_size == 1 and environ.get(PARTITION_VARIABLE, "").strip():
        notices.append(f"{PARTITION_VARIABLE} has no effect. It needs --pipeline-parallel-size.")
    if named.get("kv_cache_dtype") == "fp8_e5m2":
        notices.append("--kv-cache-dtype fp8_e5m2 runs as fp8 (E4M3): the same size, more precise, with less range.")
    if settings.kv_offloading_size and not settings.enable_prefix_caching:
        notices.append("--kv-offloading-size has no effect. The cache in host memory needs --enable-prefix-caching.")
    if unused := sorted(settings.mm_processor_kwargs.keys() - _IMAGE_SIZES):
        notices.append(f"In --mm-processor-kwargs, only {', '.join(_IMAGE_SIZES)} count, and not {', '.join(unused)}.")
    notices += judge_variables(environ, model_is_folder=os.path.isdir(os.path.expanduser(settings.model)))
    for notice in filter(None, notices):
        logger.warning("%s", notice)
    return settings


def _conflicts(settings: Settings) -> Iterator[tuple[str, str]]:
    if settings.ssl_keyfile and not settings.ssl_certfile:
        yield "ssl_keyfile", "--ssl-keyfile means nothing without a certificate. Add --ssl-certfile."
    if (given := _changed(settings, _CORS_ONLY)) and not settings.allowed_origins:
        yield given[0], f"{flag(given[0])} means nothing while CORS is off. Add --allowed-origins."
    if (given := _changed(settings, _LORA_ONLY)) and not settings.enable_lora:
        yield given[0], f"{flag(given[0])} means nothing while adapters are off. Add --enable-lora."
    elif (settings.max_cpu_loras or settings.max_loras) < settings.max_loras:
        advice = f"Raise it to {settings.max_loras}, or leave it out."
        yield "max_cpu_loras", f"--max-cpu-loras is under --max-loras. {advice}"
    names = [*settings.model_names, *(module.name for module in settings.lora_modules)]
    for module in settings.lora_modules:
        if names.count(module.name) > 1:
            yield "lora_modules", f"The name {module.name!r} is given twice. Give each adapter a name of its own."


def _changed(settings: Settings, names: tuple[str, ...]) -> list[str]:
    return [name for name in names if getattr(settings, name) != Settings.model_fields[name].default]


def _explain(name: str, reasons: list[str], named: Mapping[str, Any]) -> str:
    if name not in Settings.model_fields:
        return explain_unknown(name, list(Settings.model_fields), [*OPTIONS, *KEY_FLAGS])
    if name == "api_key" and name not in named:
        return f"{KEY_VARIABLE} cannot be used: {reasons[0].removeprefix('Value error, ')}."
    if name not in named:
        return f"No {name} was named. Give one, such as {DEFAULT_MODEL}, before any flag that takes several values."
    return explain_value(name, OTHER_NAMES.get(name), named[name], reasons)
