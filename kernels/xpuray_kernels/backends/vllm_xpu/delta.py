"""The gated delta net of vllm-xpu-kernels. It keeps each head's state as [value_size, key_size]."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from xpuray_kernels.backends.ipex.arguments import once_a_step
from xpuray_kernels.backends.vllm_xpu import parts
from xpuray_kernels.ops.delta import DeltaShape, DeltaWeights, States
from xpuray_kernels.ops.interface import Batch, UnsupportedError

# The library checks few of these. For other sizes it leaves outputs unwritten, or writes past them.
_KEY_SIZES = (64, 128, 256)
_VALUE_UNIT = 64
_HEAD_UNIT = 4
_CONV_WIDTHS = range(2, 6)


@dataclass(frozen=True)
class _Weights:
    conv: Tensor  # [channels, conv_width]
    log_rates: Tensor
    biases: Tensor  # in the model's dtype, as checkpoints hold them


_CONVERTED = WeakIdKeyDictionary()


def recurrent_as_stored(states: States) -> Tensor:
    slots, heads, key_size, value_size = states.recurrent.shape
    return states.recurrent.view(slots, heads, value_size, key_size)


def delta_net(projected: Tensor, weights: DeltaWeights, states: States, batch: Batch) -> Tensor:
    shape, state_slots = weights.shape, batch.require_state_slots()
    if batch.decode_width > 1:  # to the library they are short prompts
        batch = replace(batch, num_decodes=0, decode_width=1)
    own, width = _converted(weights), shape.channels + shape.value_heads * shape.value_size
    step, slots, has_past = once_a_step(
        batch,
        "delta sequences",
        states.recurrent,
        lambda: (parts.split(batch), state_slots.int(), batch.context_lens > batch.query_starts.diff()),
    )
    qkvz, ba = projected[:, :width].contiguous(), projected[:, width:].contiguous()
    read, gates, output = (projected.new_empty(len(projected), shape.value_heads, shape.value_size) for _ in range(3))
    for part in step:
        count, tokens = len(part.query_starts) - 1, part.tokens
        torch.ops._xpu_C.gdn_attention(
            read[tokens], gates[tokens], qkvz[tokens], ba[tokens],
            shape.key_heads, shape.value_heads, shape.key_size, shape.value_size,
            states.conv, recurrent_as_stored(states), own.conv, None, "silu", own.log_rates, own.biases,
            num_prefills=0 if part.are_decodes else count,
            num_decodes=count if part.are_decodes else 0,
            num_spec_decodes=0,
            has_initial_state=has_past[part.sequences],
            non_spec_query_start_loc=part.query_starts,
            non_spec_token_indx=None,
            non_spec_state_indices_tensor=slots[part.sequences],
            spec_query_start_loc=None,
            spec_token_indx=None,
            spec_state_indices_tensor=None,
            num_accepted_tokens=None,
            num_actual_tokens=sum(batch.host_query_lens[part.sequences]),
            tp_size=1,  # the heads are this rank's already
            reorder_input=True,  # a row holds all queries, then all keys, and so on
        )  # fmt: skip
    torch.ops._C.rms_norm(output, read, weights.norm.contiguous(), weights.eps)
    return output.mul_(functional.silu(gates, inplace=True)).flatten(1)


def require_supported(shape: DeltaShape, dtype: torch.dtype) -> None:
    # It holds the convolution's results and its output in the model's dtype, and they can pass float16's range.
    if dtype != torch.bfloat16:
        raise UnsupportedError(f"its delta net takes a --dtype of bfloat16, not {dtype}")
    if shape.key_size not in _KEY_SIZES or shape.value_size % _VALUE_UNIT:
        raise UnsupportedError(
            f"its delta net takes keys of 64, 128 or 256 and values in multiples of {_VALUE_UNIT}, "
            f"not {shape.key_size} and {shape.value_size}"
        )
    if shape.value_heads % _HEAD_UNIT:
        raise UnsupportedError(
            f"its delta net takes a multiple of {_HEAD_UNIT} value heads on a rank, not {shape.value_heads}"
        )
    if shape.conv_width not in _CONV_WIDTHS:
        raise UnsupportedError(f"its delta net takes a convolution over 2 to 5 tokens, not {shape.conv_width}")


def _converted(weights: DeltaWeights) -> _Weights:
    """Made once, and kept as long as `weights`, so a graph may read them."""
    if weights not in _CONVERTED:
        biases = weights.decay_biases.to(weights.conv.dtype).contiguous()
        _CONVERTED[weights] = _Weights(weights.conv.T.contiguous(), weights.decay_rates.log(), biases)
    converted: _Weights = _CONVERTED[weights]
    return converted
