"""Finds the trained drafter that the settings ask for."""

from pathlib import Path
from typing import NamedTuple

from xpuray_worker.config import ConfigError, EngineConfig
from xpuray_worker.loading.checkpoint import find_tensor, locate, read_config
from xpuray_worker.models import Architecture, read_architecture
from xpuray_worker.models.drafters import DrafterArchitecture
from xpuray_worker.models.drafters.draft_model import read_draft_model
from xpuray_worker.models.drafters.mtp import read_mtp
from xpuray_worker.models.quantization import AT_LOAD, Scheme, read_scheme

_INT4 = AT_LOAD["sym_int4"]


class FoundDrafter(NamedTuple):
    architecture: DrafterArchitecture
    folder: Path | None  # None for random weights
    scheme: Scheme | None  # of its checkpoint
    rounding: Scheme | None = None  # for what that leaves in 16 bits
    head_scheme: Scheme | None = None  # for its copy of the target's head; None uses the head itself


def find_drafter(
    config: EngineConfig, target: Architecture, folder: Path, scheme: Scheme | None
) -> FoundDrafter | None:
    """`folder` and `scheme` are the target's."""
    asked, has_weights = config.speculative_config, config.load_format != "dummy"
    if asked.method in ("none", "ngram", "suffix"):
        return None
    on_card = config.device != "cpu"
    is_narrow = asked.draft_lm_head_quantization == "int4" if asked.draft_lm_head_quantization else on_card
    head_scheme = _INT4 if is_narrow else None
    if asked.model is None:
        mtp = read_mtp(target)
        if mtp and (not has_weights or find_tensor(folder, "mtp.norm.weight")):
            usual = _INT4 if on_card and scheme and scheme.kind == "int4" else None
            rounding = AT_LOAD.get(asked.quantization) if asked.quantization else usual
            return FoundDrafter(mtp, folder if has_weights else None, scheme, rounding, head_scheme)
        if asked.method == "auto":
            return None
        raise ConfigError("This checkpoint has no MTP head. Leave --speculative-config out, or name a drafter in it.")
    folder = locate(asked.model, asked.revision, weights=has_weights, download_dir=config.download_dir)
    drafter = read_draft_model(read_architecture(read_config(folder)), target)
    scheme = read_scheme(drafter.own.quantization_config, asked.quantization)
    return FoundDrafter(drafter, folder if has_weights else None, scheme, None, head_scheme)
