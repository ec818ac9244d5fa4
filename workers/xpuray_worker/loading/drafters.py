"""Finds the trained drafter that the settings ask for. A drafter only adds speed, so the server starts without one."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from xpuray_worker.config import ConfigError, EngineConfig, SpeculativeConfig
from xpuray_worker.loading.checkpoint import canonical_name, fetch_mtp_files, locate, read_config, tensor_files
from xpuray_worker.models import Architecture, read_architecture
from xpuray_worker.models.drafters import DrafterArchitecture, formats
from xpuray_worker.models.drafters.assistant import read_assistant
from xpuray_worker.models.drafters.dflash import read_dflash
from xpuray_worker.models.drafters.draft_model import read_draft_model
from xpuray_worker.models.drafters.eagle3 import read_eagle3
from xpuray_worker.models.drafters.found import FoundDrafter, with_precision
from xpuray_worker.models.drafters.mtp import PREFIX, read_mtp

_NO_WEIGHTS = "The checkpoint has no weights for it. Some quantizers drop them."


class Search(NamedTuple):
    asked: SpeculativeConfig  # `auto`, if what was asked for cannot run
    found: FoundDrafter | None
    fallbacks: list[str]


def search_drafter(config: EngineConfig, target: Architecture, folder: Path, world_size: int) -> Search:
    """`folder` is the target's. It downloads the drafter's weights, unless `config` asks for random ones."""
    asked = config.speculative_config
    try:
        if found := find_drafter(config, target, folder):
            found.architecture.own.shard(0, world_size)
    except ConfigError as error:
        if asked.model is None:
            return Search(asked.without_drafter(), None, [unusable(asked, error)])
        usual = search_drafter(config.replace(speculative_config=SpeculativeConfig()), target, folder, world_size)
        return usual._replace(fallbacks=[unusable(asked, error), *usual.fallbacks])
    return Search(asked, found, [])


def unusable(asked: SpeculativeConfig, cause: object) -> str:
    name = f"The drafter {asked.model}" if asked.model else "The MTP head"
    return f"{name} is not used, so decoding is slower. {cause}"


def find_drafter(config: EngineConfig, target: Architecture, folder: Path) -> FoundDrafter | None:
    asked, has_weights = config.speculative_config, config.load_format != "dummy"
    if asked.method in ("none", "ngram", "suffix"):
        return None
    if asked.model is None or (asked.method == "mtp" and asked.model == config.model):
        return _find_mtp(config, target, folder if has_weights else None)
    if asked.method == "mtp" and target.num_mtp_layers:
        raise ConfigError("The method mtp reads the model's own head. Leave the model out of --speculative-config.")
    fetch = partial(locate, asked.model, asked.revision, download_dir=config.download_dir, vocabulary=False)
    found = with_precision(config, _read_drafter(fetch(weights=False), asked.method, target), None)
    # The weights come last, so that none are fetched for a drafter of another kind.
    return found._replace(folder=fetch(weights=True)) if has_weights else found


def _read_drafter(folder: Path, asked: str, target: Architecture) -> DrafterArchitecture:
    config = read_config(folder)
    method = formats.method_of(config)
    if asked not in ("auto", method) and (asked, method) != ("draft_model", "mtp"):  # vLLM takes that for an assistant
        raise ConfigError(
            f"--speculative-config asks for the method {asked}, and its model is for {method}. Leave the method out."
        )
    if method == "draft_model":
        return read_draft_model(read_architecture(config), target)
    return {"dflash": read_dflash, "eagle3": read_eagle3, "mtp": read_assistant}[method](config, target)


def _find_mtp(config: EngineConfig, target: Architecture, folder: Path | None) -> FoundDrafter | None:
    if (mtp := read_mtp(target)) is None:
        if config.speculative_config.method == "auto":
            return None
        raise ConfigError("This model has none. Leave --speculative-config out, or name a drafter's model in it.")
    if folder:
        fetch_mtp_files(config.model, config.revision, config.download_dir, folder)
        if not any((canonical_name(name) or "").startswith(PREFIX) for name in tensor_files(folder, with_mtp=True)):
            raise ConfigError(_NO_WEIGHTS)
    return with_precision(config, mtp, folder)
