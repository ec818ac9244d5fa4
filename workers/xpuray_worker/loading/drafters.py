"""Finds the trained drafter that the settings ask for."""

from pathlib import Path
from typing import NamedTuple

from xpuray_worker.config import ConfigError, EngineConfig
from xpuray_worker.loading.checkpoint import find_tensor, locate, read_config
from xpuray_worker.models import Architecture, read_architecture
from xpuray_worker.models.drafters import DrafterArchitecture
from xpuray_worker.models.drafters.draft_model import read_draft_model
from xpuray_worker.models.drafters.mtp import read_mtp
from xpuray_worker.models.quantization import Scheme, read_scheme


class FoundDrafter(NamedTuple):
    architecture: DrafterArchitecture
    folder: Path | None  # None for random weights
    scheme: Scheme | None


def find_drafter(
    config: EngineConfig, target: Architecture, folder: Path, scheme: Scheme | None
) -> FoundDrafter | None:
    """`folder` and `scheme` are the target's."""
    asked, has_weights = config.speculative_config, config.load_format != "dummy"
    if asked.method in ("none", "ngram", "suffix"):
        return None
    if asked.model is None:
        mtp = read_mtp(target)
        if mtp and (not has_weights or find_tensor(folder, "mtp.norm.weight")):
            return FoundDrafter(mtp, folder if has_weights else None, scheme)
        if asked.method == "auto":
            return None
        raise ConfigError("This checkpoint has no MTP head. Leave --speculative-config out, or name a drafter in it.")
    folder = locate(asked.model, asked.revision, weights=has_weights, download_dir=config.download_dir)
    drafter = read_draft_model(read_architecture(read_config(folder)), target)
    scheme = read_scheme(drafter.own.quantization_config, asked.quantization)
    return FoundDrafter(drafter, folder if has_weights else None, scheme)
