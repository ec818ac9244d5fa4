"""Calls every operation of the Triton backend as a model's step does, on tensors that hold no data."""

from dataclasses import replace

import torch

from scripts.arc import delta, encoder, experts, quantized
from xpuray_kernels.backends.triton.backend import TritonBackend
from xpuray_kernels.backends.triton.tiles import TILES
from xpuray_kernels.ops.candidates import MAX_CANDIDATES, Place
from xpuray_kernels.ops.interface import Batch, CacheShape, SamplingInputs
from xpuray_kernels.ops.lora import LoraWeights, decode_routing

VOCABULARY = 151_936
FP8_GROUPS = (3, 4)  # only these groups, and heads from 256, also get an FP8 cache, which bounds the variants
DECODE_WIDTHS = (2, 5, 16)  # between them they take each of a decode's tiles


def launch_everything(
    kind, model, query_lens, table_width=1, offset=0, window=None, *, only_attention=False, backend_class=TritonBackend,
    extras=(),
):  # fmt: skip
    """One step's launches with the tiles of `kind`. The batch's tensors start `offset` elements into their storage.

    `extras` names what attention has of "sinks", "cap" and "images".
    """
    dtype, kv_heads, group, head_size, block_size = model
    device = torch.device("meta")

    def empty(*size, dtype=dtype):
        return torch.empty(size, dtype=dtype, device=device)

    def sliced(count, dtype):
        return empty(offset + count, dtype=dtype)[offset:]

    backend = backend_class(device, TILES[kind])
    tokens, rows, hidden = sum(query_lens), len(query_lens), kv_heads * group * head_size
    tables, starts = sliced(rows * table_width, torch.int32).view(rows, -1), sliced(rows + 1, torch.int32)
    ids, lengths, numbers = sliced(tokens, torch.int64), sliced(rows, torch.int32), sliced(rows, torch.float32)
    batch = Batch(ids, ids, tables, starts, lengths, query_lens.count(1), query_lens, query_lens)
    fused = empty(tokens, kv_heads * (group + 2), head_size)
    query, key, value = fused.split([kv_heads * group, kv_heads, kv_heads], dim=1)
    x, cos_sin = empty(tokens, hidden), empty(1, head_size, dtype=torch.float32)
    logits = sliced(rows * VOCABULARY, dtype).view(rows, -1)

    sinks = empty(kv_heads * group, dtype=torch.float32) if "sinks" in extras else None
    scoring = 1.0, window, sinks, 50.0 if "cap" in extras else None

    for cache_dtype in (dtype, torch.float8_e4m3fn) if group in FP8_GROUPS or head_size >= 256 else (dtype,):
        cache = backend.allocate_cache(CacheShape(kv_heads, head_size, cache_dtype), 2, block_size, device)
        backend.attend(query, cache, batch, *scoring)
        if "images" in extras:
            backend.attend(query, cache, replace(batch, visible_ends=ids), *scoring)
        backend.attend(query, cache, replace(batch, num_decodes=0, host_context_lens=None), *scoring)
        for width in DECODE_WIDTHS:
            wide = replace(batch, num_decodes=rows, host_query_lens=[width] * rows, decode_width=width)
            wide_query = empty(rows * width, *fused.shape[1:])[:, : query.shape[1]]
            backend.attend(wide_query, cache, replace(wide, is_causal=offset % 2 == 0), *scoring)
        if not only_attention or head_size > 256:
            backend.norm_query_key_and_value(query, key, value, x[0], x[0], x[0], 1e-6)
            backend.write_cache(key, value, cache, ids)
            backend.rope_and_write_cache(query, key, value, cos_sin, cache, batch)
    if only_attention:
        return
    backend.rms_norm(x, x[0], 1e-6)
    backend.norm_query_and_key(query, key, x[0], x[0], 1e-6)
    backend.add_rms_norm(x, x, x[0], 1e-6)
    for scale in (None, x[0]):
        backend.sandwich_norm(empty(tokens, 5376), x[0], empty(tokens, 5376), x[0], 1e-6, scale)
    backend.gated_silu(x)
    backend.gated_gelu(x)
    backend.soft_cap(empty(rows, VOCABULARY), 30.0)
    backend.linear(x[:1], (empty(1000, hidden), empty(1000)))
    backend.linear(empty(5, 2048), (empty(257, 2048), empty(257)))
    backend.linear(empty(1, 14336), (empty(4096, 14336), None))
    backend.rope(query, key, ids, cos_sin)
    routing = decode_routing(sliced(tokens + 3 * rows, torch.int64), tokens, None, 0)
    for rank, widths in ((8, (4096, 1024, 1024)), (16, (4096,)), (64, (5504, 5504))):
        adapters = LoraWeights.zeros(3, rank, 4096, widths, dtype, device)
        low = backend.lora_shrink(empty(tokens, 4096), adapters, routing)
        backend.lora_expand(low, adapters, routing, empty(tokens, sum(widths)))
        backend.lora_expand_joined(empty(tokens, sum(widths) + 256), adapters, routing)
    embedding = LoraWeights.zeros(3, 16, 1, (4096,), dtype, device)
    backend.lora_expand(empty(1, tokens, 16), embedding, routing, empty(tokens, 4096))
    for operation in (quantized, experts, delta, encoder):
        operation.launch(backend, batch, empty, dtype)
    for inputs in (None, SamplingInputs(numbers, numbers, lengths, numbers, ids, ids)):
        backend.sample(logits, inputs)
        for size in (2, MAX_CANDIDATES):
            backend.pick_candidate(backend.find_candidates(logits, inputs, Place(VOCABULARY, 1, 2), size), inputs)
