"""Reads what a checkpoint says of embeddings and scores, in one way for the API and for the ranks."""

from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from tokenizers import Tokenizer

from xpuray_worker.config import AUTO_LENGTH, ConfigError, EngineSettings
from xpuray_worker.loading.checkpoint import explaining_permissions, locate_tokenizer, read_config
from xpuray_worker.loading.hub import may_lack_files
from xpuray_worker.models import Architecture, read_architecture
from xpuray_worker.models.pooling import Pooler, SentenceFiles, read_pooler, read_task

Content = TypeVar("Content")


class _Module(msgspec.Struct):
    type: str
    path: str = ""


@explaining_permissions()
def find_pooler(folder: Path, settings: EngineSettings) -> Pooler | None:
    """None for a model that generates. `folder` is what `locate` gave."""
    config = read_config(folder, settings.hf_overrides)
    modules = {} if "generate" in (settings.runner, settings.task) else _read_modules(folder)
    if (task := read_task(config, modules, settings)) is None:
        return None
    template = folder / "chat_template.jinja"
    files = SentenceFiles(
        modules,
        _read_if_there(min(folder.glob("sentence_*_config.json"), default=folder / "sentence_bert_config.json")),
        _read_if_there(folder / "config_sentence_transformers.json"),
        _read_if_there(folder / "tokenizer_config.json"),
        template.read_bytes() if template.is_file() else b"",
    )
    pooler = read_pooler(task, config, files, settings)
    is_guessed = pooler.is_encoder and task == "embed" and not (modules or settings.pooler_config.pooling_type)
    if is_guessed and may_lack_files(folder):
        raise ConfigError(
            f"The cached copy of {settings.model} has no modules.json, which says how to pool, and the hub cannot be "
            "asked for it. Start once with the network, or give --pooler-config a pooling_type."
        )
    return pooler


def read_decoder(folder: Path, settings: EngineSettings) -> Architecture:
    """Any model but an encoder, with its `pooler` if it has one."""
    pooler = find_pooler(folder, settings)
    architecture = read_architecture(read_config(folder, settings.hf_overrides), pooler)
    if pooler and pooler.max_length and settings.max_model_len in (None, AUTO_LENGTH):
        return replace(architecture, max_context=min(architecture.max_context, pooler.max_length))
    return architecture


def label_ids(pooler: Pooler, settings: EngineSettings) -> tuple[int, int] | None:
    """Of the two tokens whose logits give a score. None where the checkpoint has a classifier."""
    if pooler.label_tokens is None:
        return None
    first, second = pooler.label_tokens
    if isinstance(first, int) and isinstance(second, int):
        return first, second
    folder = locate_tokenizer(settings.model, settings.revision, settings.tokenizer, settings.download_dir)
    path, needed = folder / "tokenizer.json", f"This model scores by the tokens {first!r} and {second!r}"
    try:
        no, yes = map(Tokenizer.from_file(str(path)).token_to_id, (str(first), str(second)))
    except Exception as error:  # tokenizers raises the base class
        raise ConfigError(f"{needed}, and {path} cannot be read ({error}). Name another with --tokenizer.") from None
    if no is None or yes is None:
        raise ConfigError(f"{needed}, and its tokenizer lacks one. Set classifier_from_token in --hf-overrides.")
    return no, yes


def _read_modules(folder: Path) -> dict[str, dict[str, Any]]:
    if not (folder / "modules.json").is_file():
        return {}
    modules = {}
    for module in _read(folder / "modules.json", list[_Module]):
        kind, path = module.type.rpartition(".")[2], Path(module.path)
        if path.is_absolute() or ".." in path.parts:
            raise ConfigError(f"{folder / 'modules.json'} names a folder outside the model. Fetch it again.")
        has_config = kind in ("Pooling", "LogitScore")
        modules[kind] = _read(folder / path / "config.json", dict[str, Any]) if has_config else {}
    return modules


def _read_if_there(path: Path) -> dict[str, Any]:
    return _read(path, dict[str, Any]) if path.is_file() else {}


def _read(path: Path, kind: type[Content]) -> Content:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (FileNotFoundError, NotADirectoryError):
        raise ConfigError(f"{path} is missing, though modules.json names it. Fetch the whole model again.") from None
    except msgspec.DecodeError as error:
        raise ConfigError(f"{path} cannot be used ({error}). Correct it or fetch it again.") from None
