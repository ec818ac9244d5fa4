"""Finds a model's files, in a folder or on the Hugging Face hub, and checks that they are whole."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from xpuray_worker.config import ConfigError
from xpuray_worker.loading.hub import Repository
from xpuray_worker.loading.overrides import overridden

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json", "quantization_config.json")
MODELOPT_FILE = "hf_quant_config.json"
VOCABULARY_FILES = ("tokenizer.json", "tekken.json", "tokenizer.model", "vocab.json")
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    INDEX_FILE,
    *QUANTIZATION_FILES,
    MODELOPT_FILE,
    *VOCABULARY_FILES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
# Where quantizers, and those who put a dropped head back, store one that no index names.
MTP_FILES = ("mtp*.safetensors", "*[-_.]mtp*.safetensors", "model_extra_tensors.safetensors")
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")

# A file, or a repository and one of its widths as llama.cpp names them: OWNER/NAME-GGUF:Q4_K_M.
_GGUF_NAME = re.compile(r"(\.gguf|gguf:[\w.-]+|:(ud-)?i?q\d\w*)$", re.IGNORECASE)
_NEVER_READ = re.compile(
    r"(model\.)?(language_model\.)*"
    r"(visual|(vision|audio)_tower|embed_(vision|audio)|vision_embedder|multi_modal_projector)\."
)
_TOWER = re.compile(r"(model\.)?(language_model\.)*(visual|vision_tower|vision_embedder|embed_vision)\.")
_MTP = re.compile(r"(model\.|language_model\.)*mtp\.")
_RENAMES = (
    (re.compile(rf"^{_MTP.pattern}"), "mtp."),
    (re.compile(r"^(model\.)?language_model\.(?=lm_head)"), ""),
    (re.compile(r"^(model\.(language_model\.)+|language_model\.model\.)"), "model."),
    (re.compile(r"^midlayer\."), "layers.0."),  # EAGLE-3's
    (re.compile(r"\.block_sparse_moe\."), ".mlp."),
    (re.compile(r"(?<=\d)\.moe\.(experts\.)?(?=\d|gate_up_proj|down_proj)"), ".experts."),  # some quantizers' Gemma 4
    (re.compile(r"(?<=\d)\.w1\."), ".gate_proj."),
    (re.compile(r"(?<=\d)\.w3\."), ".up_proj."),
    (re.compile(r"(?<=\d)\.w2\."), ".down_proj."),
    (re.compile(r"^(bert|roberta)\."), ""),
    (re.compile(r"(?<=LayerNorm)\.gamma$"), ".weight"),  # the first BERT checkpoints
    (re.compile(r"(?<=LayerNorm)\.beta$"), ".bias"),
)


@contextmanager
def explaining_permissions() -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise ConfigError(
            f"{error.filename} cannot be read: permission denied. "
            "Let the user that runs xpuray read it, and enter the folders that lead to it."
        ) from None


@explaining_permissions()
def locate(
    model: str, revision: str | None, *, weights: bool, download_dir: str | None = None, vocabulary: bool = True
) -> Path:
    """The local folder of a model, with its safetensors if `weights`. A whole cached snapshot needs no network.

    A drafter's snapshot is whole without a `vocabulary`.
    """
    folder = Path(model).expanduser()
    if model and folder.is_dir():
        if revision is not None:
            raise ConfigError(f"{model} is a folder, and --revision applies only to the hub. Leave it out.")
        _refuse_only_gguf(model, [path.name for pattern in ("*", "*/*.gguf") for path in folder.glob(pattern)])
    elif _GGUF_NAME.search(model) or (folder.is_file() and _starts_as_gguf(folder)):
        raise _gguf(f"{model} is a GGUF model")
    elif folder.is_file():
        raise ConfigError(f"{model} is a file. Name the folder that holds config.json and the safetensors.")
    elif model.startswith(("/", ".", "~")):
        raise ConfigError(f"There is no folder {model}. Name a model's folder, or a hub model as OWNER/NAME.")
    else:
        folder = _from_hub(Repository(model, revision, download_dir), weights, vocabulary)
    if weights:  # otherwise it may be a tokenizer's repository, which needs no config.json
        read_config(folder)
        tensor_files(folder)
    return folder.absolute()


@explaining_permissions()
def locate_tokenizer(model: str, revision: str | None, tokenizer: str | None, download_dir: str | None) -> Path:
    """The model's own, unless `tokenizer` names another. The model's revision means nothing in another repository."""
    if not tokenizer or tokenizer == model:
        return locate(model, revision, weights=False, download_dir=download_dir)
    folder = Path(tokenizer).expanduser()
    return folder if folder.is_dir() else locate(tokenizer, None, weights=False, download_dir=download_dir)


@explaining_permissions()
def read_config(folder: Path, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """With a `quantization_config`, wherever the checkpoint keeps that."""
    if not (folder / "config.json").is_file():
        raise ConfigError(f"{folder} has no config.json. Name a whole model in the Hugging Face format.")
    config = _read_object(folder / "config.json")
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else {}
    inside = config.get("quantization_config") or text.get("quantization_config") or config.get("compression_config")
    beside = _side_quantization(folder)
    if isinstance(inside, dict) and beside.get("quant_method") in (None, inside.get("quant_method")):
        inside = beside | inside  # some versions of transformers drop fields, such as checkpoint_format
    if quantization := inside or beside:
        config["quantization_config"] = quantization
    return overridden(config, overrides or {})


@explaining_permissions()
def tensor_files(folder: Path, *, with_mtp: bool = False) -> dict[str, Path]:
    """The file that holds each tensor, by the files' own headers. A model does not need its MTP head's files."""
    files: dict[str, Path] = {}
    names = _weight_names(folder)
    if with_mtp:
        beside = sorted(path.name for pattern in MTP_FILES for path in folder.glob(pattern))
        names = [*(name for name in _mtp_names(folder) or beside if name not in names), *names]
    for path in (folder / name for name in names):
        if not path.is_file():
            raise _no_weights(path)
        try:
            path.open("rb").close()  # safetensors reports any file that it cannot open as missing
            with safe_open(path, framework="numpy") as tensors:
                stored = tensors.keys()
                files |= {name: path for name in stored if with_mtp or not _MTP.match(name)}
        except PermissionError:
            raise
        except OSError as error:
            raise ConfigError(f"{path} cannot be read ({error}). Check the disk or the mount that holds it.") from None
        except SafetensorError as error:
            raise ConfigError(
                f"{path} is truncated or damaged ({error}). Delete {path.resolve()} and fetch it again."
            ) from None
    return files


def fetch_mtp_files(model: str, revision: str | None, download_dir: str | None, folder: Path) -> None:
    """Into `folder`, which `locate` gave. Where the hub cannot be reached, the snapshot stays as it is."""
    if not Path(model).expanduser().is_dir():
        patterns = [*SMALL_FILES, *(_mtp_names(folder) or MTP_FILES)]
        Repository(model, revision, download_dir).fetch(patterns, lambda _: True, lambda _: None)


def fetch_tower_files(model: str, revision: str | None, download_dir: str | None, folder: Path) -> None:
    """Likewise, those that hold nothing but a vision tower."""
    if not Path(model).expanduser().is_dir() and not all(path.is_file() for path in tower_files(folder)):
        patterns = [*SMALL_FILES, *(path.name for path in tower_files(folder))]
        Repository(model, revision, download_dir).fetch(patterns, lambda _: True, lambda _: None)


def tower_files(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).is_file() or not (folder / INDEX_FILE).is_file():
        return [folder / name for name in _weight_names(folder)]
    return sorted({folder / file for tensor, file in _weight_map(folder).items() if _TOWER.match(tensor)})


def canonical_name(stored_name: str) -> str | None:
    """A tensor's name as a text-only Qwen model spells it. None for a tower's."""
    if _NEVER_READ.match(stored_name):
        return None
    for pattern, replacement in _RENAMES:
        stored_name = pattern.sub(replacement, stored_name)
    return stored_name


def find_tensor(folder: Path, name: str) -> tuple[Path, str] | None:
    """The file that holds the tensor of this canonical name, and its name there."""
    found = ((path, stored) for stored, path in tensor_files(folder).items() if canonical_name(stored) == name)
    return next(found, None)


def _weight_names(folder: Path) -> list[str]:
    """Only what the index names, as some repositories hold the same weights again in another layout."""
    if (folder / SINGLE_FILE).is_file():
        return [SINGLE_FILE]
    if not (folder / INDEX_FILE).is_file():
        # AutoGPTQ calls its file gptq_model-4bit-128g.safetensors, or the like.
        stem = _side_quantization(folder).get("model_file_base_name")
        return [f"{stem}.safetensors" if isinstance(stem, str) and re.fullmatch(r"[\w.-]+", stem) else SINGLE_FILE]
    named = _weight_map(folder).items()
    return sorted({file for tensor, file in named if not (_NEVER_READ.match(tensor) or _MTP.match(tensor))})


def _mtp_names(folder: Path) -> list[str]:
    weight_map = _weight_map(folder) if (folder / INDEX_FILE).is_file() else {}
    return sorted({file for tensor, file in weight_map.items() if _MTP.match(tensor)})


def _weight_map(folder: Path) -> dict[str, str]:
    weight_map = _read_object(folder / INDEX_FILE).get("weight_map")
    weight_map = weight_map if isinstance(weight_map, dict) else {}
    names = list(weight_map.values())
    if not names or not all(isinstance(name, str) and name.endswith(".safetensors") for name in names):
        raise ConfigError(f"{folder / INDEX_FILE} has no weight_map of safetensors files. Fetch it again.")
    if any(Path(name).name != name for name in names):
        raise ConfigError(f"{folder / INDEX_FILE} names files in other folders. Keep the safetensors beside it.")
    return weight_map


def _side_quantization(folder: Path) -> dict[str, Any]:
    for name in QUANTIZATION_FILES:
        if (folder / name).is_file():
            return _read_object(folder / name)
    if (folder / MODELOPT_FILE).is_file():
        return {"quant_method": "modelopt"} | _read_object(folder / MODELOPT_FILE)
    return {}


def _no_weights(path: Path) -> ConfigError:
    folder = path.parent
    if path.name != SINGLE_FILE:
        index = INDEX_FILE if (folder / INDEX_FILE).is_file() else "its quantization config"
        return ConfigError(f"{path} is missing, though {index} names it. Fetch the checkpoint again.")
    pickles = any(file.suffix in PICKLE_SUFFIXES for file in folder.iterdir())
    cause = "has only pickled weights" if pickles else f"has neither {SINGLE_FILE} nor {INDEX_FILE}"
    return ConfigError(
        f"{folder} {cause}. Pickles can run code, so only safetensors are loaded. Convert the model with "
        "transformers' save_pretrained, or pass --load-format dummy for random weights."
    )


def _read_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except PermissionError:
        raise
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path} cannot be read as JSON ({error}). Correct it or fetch it again.") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} does not hold a JSON object. Correct it or fetch it again.")
    return content


def _from_hub(repository: Repository, weights: bool, vocabulary: bool) -> Path:
    def check(names: Sequence[str]) -> None:
        _refuse_only_gguf(repository.name, names)

    def has_config_and_vocabulary(folder: Path) -> bool:
        has_vocabulary = any((folder / name).is_file() for name in VOCABULARY_FILES)
        return (folder / "config.json").is_file() and (has_vocabulary or not vocabulary)

    def has_weights(folder: Path) -> bool:
        return all((folder / name).is_file() for name in _weight_names(folder))

    folder = repository.fetch(SMALL_FILES, has_config_and_vocabulary, check)
    if not weights or has_weights(folder):
        return folder
    single = [] if (folder / INDEX_FILE).is_file() else [SINGLE_FILE]
    return repository.fetch([*SMALL_FILES, *_weight_names(folder), *single], has_weights, check)


def _refuse_only_gguf(model: str, names: Sequence[str]) -> None:
    suffixes = {Path(name).suffix.lower() for name in names}
    if ".gguf" in suffixes and ".safetensors" not in suffixes:
        raise _gguf(f"{model} has its weights only as GGUF")


def _starts_as_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _gguf(cause: str) -> ConfigError:
    return ConfigError(
        f"{cause}, and GGUF is not supported. Serve the same model in safetensors: a GPTQ, AWQ, AutoRound or FP8 "
        "checkpoint, or the 16-bit one with --quantization sym_int4 or fp8."
    )
