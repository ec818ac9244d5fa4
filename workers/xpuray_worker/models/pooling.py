"""Whether a checkpoint generates, embeds or scores, and how its hidden states become a vector or a score."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import msgspec

from xpuray_worker.config import ConfigError, EngineSettings
from xpuray_worker.models.encoder import CLASS_PREFIXES, CLASSIFIER, CONVERTIBLE_SUFFIXES
from xpuray_worker.models.fields import Count, NotNegative, checked

Task = Literal["embed", "score"]
Method = Literal["CLS", "MEAN", "LAST"]

_GENERATORS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel", "ChatModel")
_TASKS: dict[str, Task] = {"embed": "embed", "embedding": "embed", "classify": "score", "score": "score"}
_METHODS: dict[str, Method] = {
    "cls": "CLS",
    "cls_token": "CLS",
    "mean": "MEAN",
    "mean_tokens": "MEAN",
    "lasttoken": "LAST",
}
_KNOWN_MODULES = ("Transformer", "Pooling", "Normalize", "LogitScore")
_QWEN_RERANKER_WORDS = b"Judge whether the Document meets"  # with which the one template that we apply begins


@dataclass(frozen=True, kw_only=True)
class Pooler:
    task: Task
    method: Method
    is_encoder: bool
    size: int  # of what the ranks answer: the hidden size, or 1 for a score
    normalize: bool = False  # a vector, after it is cut to its dimensions
    sigmoid: bool = False  # of a score
    max_length: int | None = None  # in tokens, where the checkpoint wants fewer than the model has positions
    lowercase: bool = False  # texts, before they are tokenized
    prompts: Mapping[str, str] = field(default_factory=dict, hash=False)  # to put before a text, by name
    default_prompt: str = ""  # of a reranker: before its query, or the instruction in its template
    is_matryoshka: bool = False  # whether the checkpoint says that a vector may be cut
    matryoshka_dimensions: tuple[int, ...] = ()  # the only sizes to cut it to; empty for any
    dimensions: int | None = None  # for requests that name none
    label_tokens: tuple[str, str] | tuple[int, int] | None = None  # a score is the second's logit less the first's


class SentenceFiles(NamedTuple):
    """What sentence-transformers keeps beside a model."""

    modules: Mapping[str, Mapping[str, Any]] = {}  # the config of each in modules.json, by the name of its class
    transformer: Mapping[str, Any] = {}  # sentence_bert_config.json
    model: Mapping[str, Any] = {}  # config_sentence_transformers.json
    tokenizer: Mapping[str, Any] = {}  # tokenizer_config.json
    template: bytes = b""  # chat_template.jinja


class _Config(msgspec.Struct):
    architectures: list[str] | None = None
    model_type: str | None = None
    hidden_size: Count = 768
    num_labels: Count | None = None
    id2label: dict[str, Any] | None = None
    classifier_from_token: tuple[str, str] | None = None
    is_matryoshka: bool | None = None
    matryoshka_dimensions: list[Count] | None = None
    sentence_transformers: dict[str, Any] | None = None
    sbert_ce_default_activation_function: str | None = None
    auto_map: dict[str, Any] | None = None

    def is_a(self, *endings: str) -> bool:
        return any(name.endswith(endings) for name in self.architectures or ())

    @property
    def is_encoder(self) -> bool:
        return self.model_type in CLASS_PREFIXES


class _Transformer(msgspec.Struct):
    max_seq_length: Count | None = None
    do_lower_case: bool = False


class _Model(msgspec.Struct):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    activation_fn: str | None = None
    truncate_dim: Count | None = None

    @property
    def prompt_texts(self) -> dict[str, str]:
        return {name: text or "" for name, text in (self.prompts or {}).items()}

    @property
    def default_prompt(self) -> str:
        return self.prompt_texts.get(self.default_prompt_name or "", "")


class _LogitScore(msgspec.Struct):
    true_token_id: NotNegative
    false_token_id: NotNegative


def read_task(config: Mapping[str, Any], modules: Container[str], settings: EngineSettings) -> Task | None:
    """None for a model that generates. The flags come first, then modules.json, then the architecture's name."""
    task = _task(config, modules, settings)
    if task is None and settings.pooler_config.model_dump(exclude_none=True):
        raise ConfigError(
            "This model generates text, so --pooler-config has no effect. Leave it out, or add --convert embed."
        )
    return task


def read_pooler(task: Task, config: Mapping[str, Any], files: SentenceFiles, settings: EngineSettings) -> Pooler:
    """What would come out wrong is refused."""
    text = config.get("text_config")
    stated = checked({**text, **config} if isinstance(text, dict) else config, _Config, "config.json")
    if foreign := [name for name in files.modules if name not in _KNOWN_MODULES]:
        raise ConfigError(
            f"This model has a {foreign[0]} module in modules.json, which is not supported. "
            "Serve a model that only pools and normalizes."
        )
    pooler = (_embedder if task == "embed" else _scorer)(stated, files, settings)
    if not pooler.is_encoder:
        _check_decoder(pooler, stated, files, settings)
    return pooler


def _task(config: Mapping[str, Any], modules: Container[str], settings: EngineSettings) -> Task | None:
    flags = {"--runner": settings.runner, "--task": settings.task, "--convert": settings.convert}
    given = " and ".join(f"{flag} {value}" for flag, value in flags.items() if value not in ("auto", "none"))
    tasks = {_TASKS[value] for value in flags.values() if value in _TASKS}
    generates, pools = "generate" in flags.values(), bool(tasks) or settings.runner == "pooling"
    if len(tasks) > 1 or (generates and pools):
        raise ConfigError(f"{given} contradict each other. Leave one out.")
    names = checked(config.get("architectures") or [], list[str], "list of architectures")
    stated = _Config(names, str(config.get("model_type")))
    is_headless = stated.is_encoder or (stated.is_a("Model", CLASSIFIER) and not stated.is_a(*_GENERATORS))
    if generates and is_headless:
        raise ConfigError(f"A {', '.join(names) or stated.model_type} model cannot generate text. Leave out {given}.")
    is_embedder = "Pooling" in modules or (stated.is_encoder and not stated.is_a(CLASSIFIER))
    if is_embedder and settings.task == "score":  # by the cosine, as in vLLM
        return "embed"
    if generates or tasks:
        return next(iter(tasks), None)
    if "Pooling" in modules:
        return "embed"
    if stated.is_a(CLASSIFIER) or "LogitScore" in modules or (pools and config.get("classifier_from_token")):
        return "score"
    if stated.is_a(*CONVERTIBLE_SUFFIXES) and stated.is_encoder:
        raise ConfigError(f"{names[0]} is not supported. Serve an embedder or a reranker, or add --convert embed.")
    return "embed" if pools or is_headless else None


def _embedder(config: _Config, files: SentenceFiles, settings: EngineSettings) -> Pooler:
    asked, pooling = settings.pooler_config, files.modules.get("Pooling")
    transformer = checked(files.transformer, _Transformer, "sentence_bert_config.json")
    model = checked(files.model, _Model, "config_sentence_transformers.json")
    if any(model.prompt_texts.values()) and pooling and pooling.get("include_prompt") is False:
        raise ConfigError(
            "This model pools without its prompt (include_prompt), which is not supported. Serve another."
        )
    usual: Method = "CLS" if config.is_encoder else "LAST"
    normalizes = pooling is None or "Normalize" in files.modules
    sizes, dimensions = tuple(config.matryoshka_dimensions or ()), asked.dimensions or model.truncate_dim
    if dimensions and (dimensions > config.hidden_size or (sizes and dimensions not in sizes)):
        allowed = f"one of {', '.join(map(str, sizes))}" if sizes else f"at most {config.hidden_size}"
        raise ConfigError(f"This model has no vectors of {dimensions} dimensions. Give --pooler-config {allowed}.")
    # Qwen3-Embedding was trained to be cut, and its config does not say so.
    is_qwen3 = config.model_type == "qwen3" and pooling is not None
    return Pooler(
        task="embed",
        method=asked.pooling_type or (usual if pooling is None else _method(pooling)),
        is_encoder=config.is_encoder,
        size=config.hidden_size,
        normalize=normalizes if asked.use_activation is None else asked.use_activation,
        max_length=_max_length(transformer, config, files),
        lowercase=transformer.do_lower_case,
        prompts=model.prompt_texts,
        default_prompt=model.default_prompt,
        is_matryoshka=bool(sizes or dimensions or (is_qwen3 if config.is_matryoshka is None else config.is_matryoshka)),
        matryoshka_dimensions=sizes,
        dimensions=dimensions,
    )


def _method(pooling: Mapping[str, Any]) -> Method:
    """Old files have a flag for each mode, and new ones name it."""
    flagged = [key.removeprefix("pooling_mode_") for key, on in pooling.items() if "pooling_mode_" in key and on]
    named = pooling.get("pooling_mode") or flagged or "mean"
    mode = named if isinstance(named, str) else " and ".join(checked(named, list[str], "pooling config"))
    if mode not in _METHODS:
        raise ConfigError(f"This model pools by {mode}, which is not supported. Serve one with cls, mean or lasttoken.")
    return _METHODS[mode]


def _max_length(transformer: _Transformer, config: _Config, files: SentenceFiles) -> int | None:
    """Newer versions of sentence-transformers save it as the tokenizer's, where a huge number stands for none."""
    length = files.tokenizer.get("model_max_length")
    is_meant = config.is_encoder or bool(files.modules)
    return transformer.max_seq_length or (length if is_meant and type(length) is int and 0 < length < 2**30 else None)


def _scorer(config: _Config, files: SentenceFiles, settings: EngineSettings) -> Pooler:
    asked, method = settings.pooler_config, "CLS" if config.is_encoder else "LAST"
    if asked.dimensions or asked.pooling_type not in (None, method):
        raise ConfigError(f"This model gives one score, from its {method} token. Give --pooler-config no other choice.")
    if "Pooling" in files.modules or (config.is_encoder and not config.is_a(CLASSIFIER)):
        raise ConfigError(
            "This model is an embedder, with no classifier. Leave out --task and --convert: "
            "it then scores texts by the cosine of their vectors."
        )
    tokens = None if config.is_encoder else _label_tokens(config, files)
    if tokens is None and (count := config.num_labels or len(config.id2label or ()) or 2) != 1:
        original = "" if config.is_encoder else " For Qwen3-Reranker as published, pass only --convert classify."
        raise ConfigError(f"This classifier has {count} labels, and a score needs one. Serve a reranker.{original}")
    transformer = checked(files.transformer, _Transformer, "sentence_bert_config.json")
    model = checked(files.model, _Model, "config_sentence_transformers.json")
    return Pooler(
        task="score",
        method="CLS" if config.is_encoder else "LAST",
        is_encoder=config.is_encoder,
        size=1,
        sigmoid=asked.use_activation is not False and (tokens is not None or _has_sigmoid(config, model)),
        max_length=_max_length(transformer, config, files),
        lowercase=transformer.do_lower_case,
        prompts=model.prompt_texts,
        default_prompt=model.default_prompt,
        label_tokens=tokens,
    )


def _label_tokens(config: _Config, files: SentenceFiles) -> tuple[str, str] | tuple[int, int] | None:
    if config.classifier_from_token:
        return config.classifier_from_token
    if "LogitScore" in files.modules:
        ids = checked(files.modules["LogitScore"], _LogitScore, "LogitScore config")
        return ids.false_token_id, ids.true_token_id
    return None if config.is_a(CLASSIFIER) else ("no", "yes")


def _has_sigmoid(config: _Config, model: _Model) -> bool:
    """The activation has had three places."""
    name = (
        model.activation_fn
        or (config.sentence_transformers or {}).get("activation_fn")
        or config.sbert_ce_default_activation_function
        or "Sigmoid"
    )
    kind = str(name).rpartition(".")[2]
    if kind not in ("Sigmoid", "Identity"):
        raise ConfigError(
            f"The activation {name} is not supported. For raw scores, pass "
            """--pooler-config '{"use_activation": false}'."""
        )
    return kind == "Sigmoid"


def _check_decoder(pooler: Pooler, config: _Config, files: SentenceFiles, settings: EngineSettings) -> None:
    if pooler.method != "LAST":
        raise ConfigError(
            f"{pooler.method} pooling is supported only for BERT and RoBERTa encoders, and this is a "
            f"{config.model_type} model. Serve one of those, or a decoder that pools its last token."
        )
    if pooler.task == "score" and config.model_type != "qwen3":
        raise ConfigError(
            f"Scores from a {config.model_type} model are not supported. "
            "Serve Qwen3-Reranker, or a BERT or RoBERTa cross-encoder."
        )
    is_for_pairs = "LogitScore" in files.modules and b"document" in files.template
    if is_for_pairs and _QWEN_RERANKER_WORDS not in files.template and settings.convert != "classify":
        raise ConfigError(
            "This reranker has a template of its own in chat_template.jinja, and only Qwen3-Reranker's is supported. "
            "Serve that model, or pass --convert classify to use its template all the same."
        )
    if files.modules and "AutoModel" in (config.auto_map or {}):
        raise ConfigError(
            "This model pools with code of its own, which may attend in both directions, and which is never run. "
            """If it is a plain causal model, pass --hf-overrides '{"auto_map": null}'."""
        )
    unusable = {
        "--pipeline-parallel-size": settings.pipeline_parallel_size > 1,
        "--enable-lora": settings.enable_lora,
        "--speculative-config": settings.speculative_config.method not in ("auto", "none")
        or settings.speculative_config.model,
    }
    if flag := next((flag for flag, is_given in unusable.items() if is_given), None):
        raise ConfigError(f"{flag} does not work with a model that gives embeddings or scores. Leave it out.")
