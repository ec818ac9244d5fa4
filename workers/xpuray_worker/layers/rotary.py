"""The table of rotations that RoPE applies at each position."""

import math

import torch
from torch import Tensor

from xpuray_worker.models.rope import LinearScaling, Llama3Scaling, LongScaling, ProportionalScaling, Rope, YarnScaling


def rotation_table(rope: Rope, num_positions: int) -> Tensor:
    """[positions, rope.size] in float32 on the host: the cosines, then the sines."""
    size, theta = rope.size, rope.theta
    # Models were trained on angles rounded to float32, so more precision here would be further from them.
    periods = theta ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
    frequencies, amplitude = 1.0 / periods, 1.0
    match rope.scaling:
        case LinearScaling() as linear:
            frequencies = frequencies / linear.factor
        case Llama3Scaling() as llama3:
            frequencies = torch.lerp(frequencies, frequencies / llama3.factor, _llama3_stretch(llama3, frequencies))
        case YarnScaling() as yarn:
            frequencies = torch.lerp(frequencies, frequencies / yarn.factor, _yarn_stretch(yarn, size, theta))
            amplitude = yarn.amplitude
        case LongScaling() as long:
            frequencies, amplitude = 1.0 / (torch.tensor(long.factors(num_positions)) * periods), long.amplitude
        case ProportionalScaling() as proportional:
            frequencies = frequencies / proportional.factor
            frequencies[int(proportional.partial_rotary_factor * size // 2) :] = 0
    angles = torch.outer(torch.arange(num_positions, dtype=torch.float32), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(amplitude)


def _llama3_stretch(scaling: Llama3Scaling, frequencies: Tensor) -> Tensor:
    """For each pair, from 0 if it turned often within the trained context to 1 if it turned seldom."""
    turns = frequencies * (scaling.original_max_position_embeddings / math.tau)
    band = max(scaling.high_freq_factor - scaling.low_freq_factor, 1e-9)
    return ((scaling.high_freq_factor - turns) / band).clamp(0, 1)


def _yarn_stretch(scaling: YarnScaling, rotary_size: int, theta: float) -> Tensor:
    """The same, but the ramp between the two is linear in the pair's index."""

    def pair_with(turns: float) -> float:
        return rotary_size / 2 * math.log(scaling.original_max_position_embeddings / (turns * math.tau), theta)

    first, last = pair_with(scaling.beta_fast), pair_with(scaling.beta_slow)
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rotary_size - 1)
    return ((torch.arange(rotary_size // 2, dtype=torch.float32) - first) / (last - first or 1e-3)).clamp(0, 1)
