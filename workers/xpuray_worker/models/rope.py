"""The kinds of RoPE, and which of them a config asks for."""

import math
from dataclasses import dataclass
from typing import Annotated

import msgspec

from xpuray_worker.config import ConfigError
from xpuray_worker.models.fields import Config, Count, Positive, checked


@dataclass(frozen=True)
class LinearScaling:
    factor: Positive


@dataclass(frozen=True)
class Llama3Scaling:
    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Count


@dataclass(frozen=True)
class YarnScaling:
    factor: Positive
    original_max_position_embeddings: Count
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: Positive | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0

    @property
    def amplitude(self) -> float:
        """What cosines and sines are multiplied by, to keep attention as sharp over the longer context."""
        if self.attention_factor is not None:
            return self.attention_factor
        growth = 0.1 * math.log(max(self.factor, 1.0))
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth


@dataclass(frozen=True)
class LongScaling:
    """LongRoPE divides each pair's frequency by a factor of its own."""

    short_factor: tuple[Positive, ...]
    long_factor: tuple[Positive, ...]
    original_max_position_embeddings: Count
    factor: Positive
    attention_factor: Positive | None = None

    def factors(self, max_model_len: int) -> tuple[float, ...]:
        """As in vLLM, all sequences get one set. A change in mid-sequence would make its cached keys wrong."""
        return self.long_factor if max_model_len > self.original_max_position_embeddings else self.short_factor

    @property
    def amplitude(self) -> float:
        growth = math.log(max(self.factor, 1.0), max(self.original_max_position_embeddings, 2))
        return self.attention_factor or math.sqrt(1 + growth)


@dataclass(frozen=True)
class ProportionalScaling:
    """Only the first share of the pairs turns, at the frequencies that they have in the whole head."""

    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    factor: Positive = 1.0


RopeScaling = LinearScaling | Llama3Scaling | YarnScaling | LongScaling | ProportionalScaling
_SCALINGS: dict[str, type[RopeScaling]] = {
    "linear": LinearScaling,
    "llama3": Llama3Scaling,
    "yarn": YarnScaling,
    "longrope": LongScaling,
    "proportional": ProportionalScaling,
}


@dataclass(frozen=True)
class Rope:
    size: int  # it turns this many elements at the start of a head
    theta: float
    scaling: RopeScaling | None

    def max_context(self, max_positions: int) -> int:
        """Configs with llama3 or LongRoPE state the stretched length, and those with linear scaling the trained one."""
        if isinstance(self.scaling, LinearScaling):
            return int(max_positions * self.scaling.factor)
        if isinstance(self.scaling, YarnScaling):
            return int(self.scaling.original_max_position_embeddings * self.scaling.factor)
        return max_positions


def read_rope(fields: Config, head_size: int, *, may_be_partial: bool) -> Rope:
    """`mrope_section` changes nothing, as a text token has one position on all its axes."""
    stated = fields.rope_scaling or fields.rope_parameters or {}
    rope = {key: value for key, value in stated.items() if value is not None}
    if any(isinstance(value, dict) for value in rope.values()):
        raise ConfigError("RoPE parameters for each type of layer are not supported. Serve a model with one set.")
    theta = checked(_parameter(fields, "rope_theta"), float, "rope_theta")
    if theta <= 1:
        raise ConfigError(f"config.json has a rope_theta of {theta}, and it must be above 1. Correct it.")
    if fields.original_max_position_embeddings:
        rope["original_max_position_embeddings"] = fields.original_max_position_embeddings
    rope.setdefault("original_max_position_embeddings", fields.max_position_embeddings)
    kind = rope.get("rope_type", rope.get("type"))
    share = checked(_parameter(fields, "partial_rotary_factor"), float, "partial_rotary_factor")
    rope["partial_rotary_factor"] = share
    size = _rotary_size(1.0 if kind == "proportional" else share, head_size, may_be_partial)
    if kind is None and "factor" in rope:
        raise ConfigError("config.json scales RoPE by a factor but does not say how. Add a rope_type.")
    if kind in (None, "default"):
        return Rope(size, theta, None)
    if (stated_as := _SCALINGS.get(str(kind))) is None:
        known = ", ".join(_SCALINGS)
        raise ConfigError(f"The RoPE type {kind!r} is not supported. Serve a model with one of: default, {known}.")
    if stated_as is LongScaling:
        trained = checked(rope["original_max_position_embeddings"], int, "original_max_position_embeddings")
        rope.setdefault("factor", fields.max_position_embeddings / max(trained, 1))
    scaling = checked(rope, stated_as, f"{kind} RoPE scaling")
    if isinstance(scaling, LongScaling) and {len(scaling.short_factor), len(scaling.long_factor)} != {size // 2}:
        raise ConfigError(
            f"LongRoPE needs {size // 2} numbers in both short_factor and long_factor. Correct config.json."
        )
    return Rope(size, theta, scaling)


def _rotary_size(share: float, head_size: int, may_be_partial: bool) -> int:
    if share != 1 and not may_be_partial:
        raise ConfigError("This family has no partial_rotary_factor. Serve a model that rotates whole heads.")
    size = int(head_size * share) if 0 < share <= 1 else 0
    if size == 0 or size % 2:
        raise ConfigError(
            f"config.json rotates {share:g} of each head of size {head_size}, and RoPE needs whole pairs of it. "
            "Correct head_dim or partial_rotary_factor."
        )
    return size


def _parameter(fields: Config, name: str) -> object:
    """A rope_scaling added by hand to a config that transformers 5 saved leaves the rest in rope_parameters."""
    places = (fields.rope_scaling or {}).get(name), (fields.rope_parameters or {}).get(name), getattr(fields, name)
    return next((value for value in places if value is not None), 1.0)
