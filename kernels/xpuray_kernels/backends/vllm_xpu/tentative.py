"""Tentative steps of the delta net, on states in the library's layout. Its own kernels need a state for each draft."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from xpuray_kernels.backends.reference import delta as reference
from xpuray_kernels.backends.vllm_xpu.delta import recurrent_as_stored
from xpuray_kernels.ops.delta import Accepted, DeltaWeights, States
from xpuray_kernels.ops.interface import Batch


@dataclass(frozen=True)
class Tentative:
    delta_net: Callable[[Tensor, DeltaWeights, States, Batch], Tensor]
    accept_tokens: Callable[[DeltaWeights, States, Accepted], None]
    fallback: str | None = None


def load(device: torch.device) -> Tentative:
    if not importlib.util.find_spec("triton"):
        fallback = "The delta net verifies drafts with the slow reference kernels. Install Triton for this card."
        return Tentative(_reference_delta_net, _reference_accept_tokens, fallback)
    from xpuray_kernels.backends.triton import backend, delta_tentative

    tiles = delta_tentative.TILES[backend.device_kind(device)]
    return Tentative(
        partial(delta_tentative.delta_net, tiles=tiles, is_transposed=True),
        partial(delta_tentative.accept_tokens, tiles=tiles, is_transposed=True),
    )


def _reference_delta_net(projected: Tensor, weights: DeltaWeights, states: States, batch: Batch) -> Tensor:
    return reference.delta_net(projected, weights, _by_key(states), batch)


def _reference_accept_tokens(weights: DeltaWeights, states: States, accepted: Accepted) -> None:
    reference.accept_tokens(weights, _by_key(states), accepted)


def _by_key(states: States) -> States:
    return replace(states, recurrent=recurrent_as_stored(states).mT)
