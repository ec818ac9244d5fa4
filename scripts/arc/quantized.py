"""The quantized products: every tile for int4, and a few launches for the other formats."""

import torch

from xpuray_kernels.backends.triton.quantized_tiles import TILES
from xpuray_kernels.ops.quantized import FOUR_BIT_KINDS, QuantizedWeight

OUTPUTS, INPUTS = 768, 5120
BATCH, LONG_PROMPT = 32, 2048
_SCALE_DTYPES = {"fp8": torch.float32, "mxfp4": torch.uint8, "nvfp4": torch.uint8}


def launch(backend, batch, empty, dtype):
    def weight(kind, group_size, has_zeros=False, bias=None, scale_dtype=dtype):
        groups = OUTPUTS, INPUTS // group_size
        values = empty(OUTPUTS, INPUTS // 2 if kind in FOUR_BIT_KINDS else INPUTS, dtype=torch.uint8)
        scales = empty(*groups, dtype=_SCALE_DTYPES.get(kind, scale_dtype))
        zeros = empty(*groups, dtype=torch.uint8) if has_zeros else None
        row_scales = empty(OUTPUTS, dtype=torch.float32) if kind == "nvfp4" else None
        return backend.pack_quantized(QuantizedWeight(kind, values, scales, zeros, None, row_scales), bias)

    tile_sizes = [tile.most_tokens for tile in TILES[backend.tiles.kind].matmuls]
    products = [(weight("int4", 128), [len(batch.positions), 1, *tile_sizes, LONG_PROMPT])]
    # The dtypes differ only in a conversion, so they share the other formats between them.
    if dtype == torch.bfloat16:
        products.append((weight("fp8", 128), [1, 2, BATCH]))
        products.append((weight("int4", 128, scale_dtype=torch.float16), [1, 2, BATCH, LONG_PROMPT]))
        products.append((weight("nvfp4", 16), [1, 2, BATCH, LONG_PROMPT]))
        products.append((weight("mxfp4", 32), [1, 2, BATCH]))
    if dtype == torch.float16:
        products.append((weight("nvfp4", 16), [1, 2, BATCH]))
        products.append((weight("int4", 32, has_zeros=True, bias=empty(OUTPUTS)), [1, 2, BATCH]))
        products.append((weight("int4", 128, has_zeros=True), [2]))
        products.append((weight("int4", 32, scale_dtype=torch.bfloat16), [2, BATCH]))
        products += [(weight("int8", INPUTS), [2, BATCH]), (weight("fp8", INPUTS), [1])]
    for packed, token_counts in products:
        for tokens in token_counts:
            backend.quantized_linear(empty(tokens, INPUTS), packed)
