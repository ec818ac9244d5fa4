"""A gated delta-net layer of the largest dense hybrid model."""

from dataclasses import replace

import torch

from xpuray_kernels.backends.triton import delta_tentative
from xpuray_kernels.ops.delta import Accepted, DeltaShape, DeltaWeights, States

SHAPE = DeltaShape(key_heads=16, value_heads=48, key_size=128, value_size=128, conv_width=4)


def launch(backend, batch, empty, dtype, shape=SHAPE):
    heads, decays = shape.value_heads, empty(shape.value_heads, dtype=torch.float32)
    projected = empty(sum(batch.host_query_lens), shape.channels + heads * (shape.value_size + 2))
    conv = empty(shape.conv_width, shape.channels)
    weights = DeltaWeights(shape, conv, decays, decays, empty(shape.value_size), 1e-6)
    batch = replace(batch, state_slots=batch.slots[: len(batch.host_query_lens)])
    states = States.allocate(shape, 2, dtype, projected.device, max_logged=len(projected))
    backend.delta_net(projected, weights, states, batch)

    sequences = len(batch.host_query_lens)
    width = len(projected) // sequences
    batch = replace(batch, num_decodes=sequences, decode_width=width, is_tentative=True)
    projected, accepted = projected[: sequences * width], Accepted(width, *[batch.state_slots] * 4)
    for is_transposed in (False, True):  # the second is for the vllm-xpu backend
        tiles = delta_tentative.TILES[backend.tiles.kind]
        delta_tentative.delta_net(projected, weights, states, batch, tiles, is_transposed=is_transposed)
        delta_tentative.accept_tokens(weights, states, accepted, tiles, is_transposed=is_transposed)
