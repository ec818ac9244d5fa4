"""A drafter's weights: where they are, and how precisely they are held."""

from pathlib import Path
from typing import NamedTuple

from xpuray_worker.config import EngineConfig
from xpuray_worker.models.drafters.architecture import DrafterArchitecture
from xpuray_worker.models.quantization import AT_LOAD, Scheme, read_scheme

_INT4 = AT_LOAD["sym_int4"]


class FoundDrafter(NamedTuple):
    architecture: DrafterArchitecture
    folder: Path | None  # None for random weights
    scheme: Scheme | None  # of its checkpoint
    rounding: Scheme | None = None  # for what that leaves in 16 bits
    head_scheme: Scheme | None = None  # for its copy of the target's head; None uses the head itself


def with_precision(config: EngineConfig, drafter: DrafterArchitecture, folder: Path | None) -> FoundDrafter:
    """On a card a draft costs the bytes that it reads, and a wrong one costs only time. So narrow weights pay."""
    asked, on_card = config.speculative_config, config.device != "cpu"
    is_narrow = asked.draft_lm_head_quantization == "int4" if asked.draft_lm_head_quantization else on_card
    head_scheme = _INT4 if is_narrow and not (drafter.has_vocabulary or drafter.has_head) else None
    if drafter.method != "mtp" or drafter.reads:  # it has a checkpoint of its own
        scheme = read_scheme(drafter.own.quantization_config, asked.quantization)
        return FoundDrafter(drafter, folder, scheme, None, head_scheme)
    scheme = read_scheme(drafter.own.quantization_config, config.quantization)
    usual = _INT4 if on_card and scheme and scheme.bits == 4 else None
    rounding = AT_LOAD.get(asked.quantization) if asked.quantization else usual
    return FoundDrafter(drafter, folder, scheme, rounding, head_scheme)
