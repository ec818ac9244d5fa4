"""One file for each family. Every module here lists its forms in `FAMILIES`, and is found without being named."""

import importlib
import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from xpuray_worker.config import ConfigError
from xpuray_worker.models.architecture import Architecture
from xpuray_worker.models.encoder import CLASSIFIER
from xpuray_worker.models.family import Family
from xpuray_worker.models.fields import checked
from xpuray_worker.models.pooling import Pooler

FAMILIES: dict[str, Family] = {
    family.name: family
    for module in pkgutil.iter_modules(__path__)
    for family in importlib.import_module(f"{__name__}.{module.name}").FAMILIES
}


def read_architecture(config: Mapping[str, Any], pooler: Pooler | None = None) -> Architecture:
    """Takes a config as it was published or as transformers 5 saves it."""
    names = checked(config.get("architectures") or [], list[str], "list of architectures")
    for family in FAMILIES.values():
        stem = family.name.removesuffix("ForCausalLM")
        headless = {f"{stem}Model", f"{stem}{CLASSIFIER}"} if pooler else set()
        for name, model_type in filter(None, [(family.name, family.model_type), family.multimodal]):
            if {name, *headless}.intersection(names) or (not names and config.get("model_type") == model_type):
                return _pooling(family.read(config), pooler) if pooler else family.read(config)
    found = ", ".join(names) or config.get("model_type") or "(none is named in config.json)"
    known = [*FAMILIES, *(family.multimodal[0] for family in FAMILIES.values() if family.multimodal)]
    kind = "a BERT or RoBERTa encoder, or a model" if pooler else "a model"
    raise ConfigError(f"The architecture {found} is not supported. Serve {kind} of one of: {', '.join(known)}.")


def _pooling(architecture: Architecture, pooler: Pooler) -> Architecture:
    """No head is loaded, so it is as large as a model whose head is its embedding."""
    pooler = replace(pooler, size=architecture.hidden_size) if pooler.task == "embed" else pooler
    return replace(architecture, pooler=pooler, tied_embeddings=True, num_mtp_layers=0)
