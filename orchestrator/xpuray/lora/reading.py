"""Reads a PEFT LoRA adapter as factors for the served model, or refuses it."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from xpuray.lora.base_model import Base, check_base, served_weight
from xpuray.lora.contents import Pair, sort_tensors
from xpuray.lora.files import CONFIG_FILE, AdapterError, weight_file
from xpuray.lora.peft_config import MERGE, PeftConfig, read_peft_config
from xpuray.lora.weights import equal_when_rounded, map_tensors
from xpuray_worker.models.tensors import EMBEDDING, HEAD

_TOWER_OUTPUT = re.compile(r"(^|\.)(visual|vision_tower|embed_vision)\.(.+\.)?lora_(embedding_)?B(\.|$)")


class Factors(NamedTuple):
    """The module's weight, as [outputs, inputs], gains scale * b @ a."""

    module: str  # a key of lora_targets
    a: Tensor  # [rank, inputs], in the stored dtype
    b: Tensor  # [outputs, rank]
    scale: float


class Reading(NamedTuple):
    factors: Iterator[Factors]
    changes_tower: bool  # training on text alone leaves a vision tower's B factors at 0


def read_adapter(folder: Path, base: Base, max_rank: int, *, stated_base: str | None = None) -> Reading:
    """In the order of `lora_targets`. `stated_base` replaces the base model that the adapter names.

    The call makes every check but one: a value out of range is refused when the iterator comes to it.
    """
    config = read_peft_config(folder)
    check_base(stated_base or config.base_model_name_or_path, base, is_stated=bool(stated_base))
    targets = base.architecture.lora_targets()
    pairs, whole_weights = sort_tensors(tensors := map_tensors(weight_file(folder)), targets)
    tied = base.architecture.tied_embeddings and config.ties_factors()
    if tied:
        pairs |= _tied_pairs(pairs)
    _check_targeted(pairs, config, tied=tied)
    sizings = config.sizings([pair.name for pair in pairs.values()])
    for module, pair in pairs.items():
        # A tied head has the embedding's rank, though PEFT scales it by its own.
        if len(pair.a) != sizings[pair.name].rank and not (tied and module == HEAD):
            raise AdapterError(
                f"{pair.name} has rank {len(pair.a)} in the weights and {sizings[pair.name].rank} in {CONFIG_FILE}, so "
                "its scale is unknown. Correct r or rank_pattern, or fetch both files again."
            )
    if (rank := max(len(pair.a) for pair in pairs.values())) > max_rank:
        raise AdapterError(f"The adapter has rank {rank}, and the limit is {max_rank}. Set --max-lora-rank {rank}.")
    if base.has_weights:
        _check_unchanged(whole_weights, base)
    factors = (_load(each, pairs[each], sizings[pairs[each].name].scale) for each in targets if each in pairs)
    return Reading(factors, any(tensor.any() for key, tensor in tensors.items() if _TOWER_OUTPUT.search(key)))


def _tied_pairs(pairs: Mapping[str, Pair]) -> dict[str, Pair]:
    """Tied, the head's update is the embedding's transposed, and either gives the other.

    If both are stored, each is used as it is. On a 16-bit model PEFT's cast to float32 unties them, and they drift.
    """
    embedding, head = pairs.get(EMBEDDING), pairs.get(HEAD)
    if embedding and not head:
        return {HEAD: Pair(HEAD, embedding.b.T, embedding.a.T)}
    if head and not embedding:
        return {EMBEDDING: Pair(EMBEDDING, head.b.T, head.a.T)}
    return {}


def _check_targeted(pairs: Mapping[str, Pair], config: PeftConfig, *, tied: bool) -> None:
    targeted = config.targeted([*pairs, *(pair.name for pair in pairs.values())])
    for module, pair in pairs.items():
        if targeted.isdisjoint((module, pair.name)) and not (tied and module in (EMBEDDING, HEAD)):
            raise AdapterError(
                f"The adapter has factors for {pair.name}, which {CONFIG_FILE} leaves out. Correct target_modules, "
                "exclude_modules or layers_to_transform, or remove those factors."
            )


def _check_unchanged(whole_weights: Mapping[str, Tensor], base: Base) -> None:
    for module, weight in whole_weights.items():
        if not equal_when_rounded(weight, served_weight(base, module)):
            raise AdapterError(
                f"The adapter's copy of the whole {module} differs from the served model's: it was changed in "
                f"training, or it is another base model's. {MERGE}"
            )


def _load(module: str, pair: Pair, scale: float) -> Factors:
    a, b = (factor.clone(memory_format=torch.contiguous_format) for factor in (pair.a, pair.b))
    if not (a.isfinite().all() and b.isfinite().all()):
        raise AdapterError(
            f"The factors of {pair.name} hold NaN or infinite values. Use a checkpoint from before training diverged."
        )
    if max(float(a.abs().max()), abs(scale) * float(b.abs().max())) > torch.finfo(torch.float16).max:
        raise AdapterError(f"The factors of {pair.name}, scaled, are beyond float16's range. Check lora_alpha.")
    return Factors(module, a, b, scale)
