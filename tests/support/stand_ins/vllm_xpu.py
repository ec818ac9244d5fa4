"""Stands in for vllm-xpu-kernels. Its operations are registered with torch under upstream's schemas.

Checked against flash_attn_interface.py of the 0.1.16.2 wheel, and against vllm-project/vllm-xpu-kernels at 4543b58:
in csrc, the two torch_bindings.cpp, layernorm.cpp, activation.cpp, pos_encoding_kernels.cpp, cache.cpp, utils.h,
flash_attn/flash_api.cpp, xpu/lora/lora_ops.cpp, and in xpu/onednn, onednn_matmul.cpp and the two matmuls' headers.
"""

import functools
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch

from tests.support.stand_ins import maths, vllm_xpu_delta, vllm_xpu_experts
from tests.support.stand_ins.maths import dense, require

PACKAGE = "vllm_xpu_kernels"
FLASH = f"{PACKAGE}.flash_attn_interface"


def rms_norm(result, input, weight, epsilon):
    dense(input.dtype, result=result, weight=weight)
    require(2 <= input.dim() <= 4 and result.shape == input.shape, "the result must match the input")
    result.copy_(maths.normed(input, weight, epsilon))


def fused_add_rms_norm(input, residual, weight, epsilon):
    dense(input.dtype, residual=residual, weight=weight)
    maths.dense_rows(input.dtype, input=input)
    input.copy_(maths.normed(residual.add_(input), weight, epsilon))


def silu_and_mul(result, input):
    dense(input=input)
    maths.gate(input, result)


def gelu_tanh_and_mul(out, input):
    dense(input=input)
    maths.gate(input, out, maths.gelu_tanh)


def rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox):
    queries, keys = (x.view(len(x), -1, head_size) for x in (query, key))
    maths.dense_rows(query.dtype, query=query, key=key)
    require(queries.shape[1] % keys.shape[1] == 0, "the heads must be a multiple of the KV heads")
    for heads in (queries, keys):
        maths.rotate(heads, positions, cos_sin_cache, is_neox)


def _fp8_bits(x, scale):
    """fmin and fmax drop a NaN."""
    limit = torch.tensor(448.0)
    return (x.float() / scale).fmin(limit).fmax(-limit).to(torch.float8_e4m3fn).view(torch.uint8).contiguous()


def _descaled(cache, scale, dtype):
    require(scale is not None and scale.dtype == torch.float32, "an FP8 cache needs float32 scales")
    require(scale.untyped_storage().nbytes() == 4, "a scale must be a view of a single number")
    return (cache.float() * scale).to(dtype)


def reshape_and_cache_flash(key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, k_scale, v_scale):
    require(kv_cache_dtype in ("auto", "fp8", "fp8_e4m3"), "not in the stand-in")
    dense(torch.int64, slot_mapping=slot_mapping)
    dense(torch.float32, k_scale=k_scale, v_scale=v_scale)
    if kv_cache_dtype != "auto":
        maths.dense_rows(key.dtype, key=key, value=value)
        key, value = _fp8_bits(key, k_scale), _fp8_bits(value, v_scale)
        key_cache, value_cache = key_cache.view(torch.uint8), value_cache.view(torch.uint8)
    maths.store(key, value, key_cache, value_cache, slot_mapping)


def flash_attn_varlen_func(
    q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k=None, seqused_k=None, q_v=None, dropout_p=0.0,
    softmax_scale=None, causal=False, window_size=None, softcap=0.0, alibi_slopes=None, deterministic=False,
    return_attn_probs=False, block_table=None, return_softmax_lse=False, out=None, scheduler_metadata=None,
    q_descale=None, k_descale=None, v_descale=None, num_splits=0, fa_version=2, s_aux=None, num_splits_kv=None,
    is_mix_batch=True, host_kv_lens=None,
):  # fmt: skip
    require((q_v, dropout_p, softcap, alibi_slopes) == (None, 0, 0, None), "not in the stand-in")
    require((scheduler_metadata, q_descale, num_splits_kv, host_kv_lens) == (None,) * 4, "not in the stand-in")
    require(num_splits <= 1 and fa_version == 2, "only FA2 is there, without num_splits")
    require(block_table is not None and seqused_k is not None, "a block table needs seqused_k")
    require(cu_seqlens_k is None, "cu_seqlens_k cannot go with seqused_k")
    dense(torch.int32, seqused_k=seqused_k)
    block_size, head_size = k.shape[1], q.shape[2]
    require(q.stride(2) == 1 and head_size * k.itemsize % 16 == 0, "a head must fill whole runs of 16 bytes")
    require(head_size <= 512 and (block_size in (16, 32) or block_size % 64 == 0), "no kernel has these sizes")
    module = sys.modules[FLASH]
    if head_size in module.head_sizes_left_out:
        module._warned_missing_configs.add(f"head size {head_size} not compiled")
    if k.dtype == v.dtype == torch.float8_e4m3fn:
        k, v = _descaled(k, k_descale, q.dtype), _descaled(v, v_descale, q.dtype)
    # Only the decode kernel, run alone, splits a context between work-groups.
    kernels = "split decode" if max_seqlen_q == 1 else "prefill and unsplit decode" if is_mix_batch else "prefill"
    module.launches.append((kernels, len(q), max_seqlen_k))
    out = torch.empty_like(q) if out is None else out
    scale = head_size**-0.5 if softmax_scale is None else softmax_scale
    left, right = window_size or (-1, -1)
    maths.attend(
        out, q, k, v, cu_seqlens_q, seqused_k, max_seqlen_q, max_seqlen_k, block_table, scale, causal, left, right,
        s_aux,
    )  # fmt: skip
    return out


def _check_slices(weights, low, indices):
    dense(torch.int32, lora_indices=indices)
    dense(low=low)
    require(1 <= len(weights) <= 8, "there must be 1 to 8 slices")
    require(low.dim() == 3 and len(low) == len(weights), "the buffer must be [slices, tokens, rank]")
    require(len({(len(each), each.dtype) for each in weights}) == 1, "the slices must agree in adapters and dtype")


def lora_shrink(inputs, lora_a_weights, output_tensor, lora_indices, scaling):
    _check_slices(lora_a_weights, output_tensor, lora_indices)
    for a, low in zip(lora_a_weights, output_tensor.zero_(), strict=True):
        require(low.shape == (len(inputs), a.shape[1]), "the buffer must be [slices, tokens, rank]")
        rows, values = maths.products(inputs, a, lora_indices)
        low[rows] = (values * scaling).to(low.dtype)


def lora_expand(inputs, lora_b_weights, output_tensor, lora_indices, offset_start, add_inputs):
    _check_slices(lora_b_weights, inputs, lora_indices)
    for b, low in zip(lora_b_weights, inputs, strict=True):
        maths.add_products(low, b, output_tensor, lora_indices, offset_start, add_inputs)
        offset_start += b.shape[1]


def _nibbles(words):
    """Eight from each int32 along the last dimension, the lowest first."""
    require(words.dtype == torch.int32, "nibbles must come in int32")
    return (words[..., None] >> torch.arange(0, 32, 4) & 15).flatten(-2)


def _multiply(a, weight, bias):
    require(a.dtype in maths.HALVES, "the input must be fp16 or bf16")
    require(a.dim() == 2 and a.stride(1) == 1, "the input's rows must be contiguous")
    require(bias is None or (bias.is_contiguous() and bias.shape == weight.shape[1:]), "the bias must be [n]")
    (m, k), n = a.shape, weight.shape[1]
    result = torch.empty_strided((m, n), (a.stride(0) // k * n, 1), dtype=a.dtype)
    return result.copy_(a.double() @ weight + (0 if bias is None else bias.double()))


def int4_gemm_w4a16(a, b, bias, b_scale, b_zp, group_size, g_idx):
    require(b.stride(0) == 1, "Int4 weight must be in NT format")
    dense(B_scale=b_scale, B_zp=b_zp)
    require(b_scale.dtype in (*maths.HALVES, torch.float32), "oneDNN has no such scales")
    values = _nibbles(b.T).T
    require(b_scale.shape == (len(values) // group_size, b.shape[1]), "the scales must be [k / group_size, n]")
    if b_zp.dim() == 1:
        require(b_zp.dtype == torch.int8 and len(b_zp) == 1, "a common zero point must be one int8")
    zeros = b_zp if b_zp.dim() == 1 else _nibbles(b_zp).repeat_interleave(group_size, 0)
    weight = (values - zeros) * b_scale.double().repeat_interleave(group_size, 0)
    return _multiply(a if g_idx is None else a.index_select(-1, g_idx), weight, bias)


def fp8_gemm_w8a16(a, b, b_scale, bias):
    require(b.dtype == torch.float8_e4m3fn and 1 in b.stride(), "the weight must be fp8, plain or transposed")
    dense(B_scale=b_scale)
    scales = b_scale.double()
    if scales.dim() == 2 and len(scales) > 1:
        size = len(b) // len(scales)
        scales = scales.repeat_interleave(size, 0).repeat_interleave(size, 1)
        require(scales.shape == b.shape, "the scales of blocks must be [k / size, n / size]")
    return _multiply(a, b.double() * scales, bias)


def _is_architecture(*names):
    return lambda device_index=-1: sys.modules[PACKAGE].architecture in names


SCHEMAS = {
    "_C::rms_norm(Tensor! result, Tensor input, Tensor? weight, float epsilon) -> ()": rms_norm,
    "_C::fused_add_rms_norm(Tensor! input, Tensor! residual, Tensor? weight, float epsilon) -> ()": fused_add_rms_norm,
    "_C::silu_and_mul(Tensor! result, Tensor input) -> ()": silu_and_mul,
    "_C::gelu_tanh_and_mul(Tensor! out, Tensor input) -> ()": gelu_tanh_and_mul,
    "_C::rotary_embedding(Tensor positions, Tensor! query, Tensor!? key, int head_size, Tensor cos_sin_cache, "
    "bool is_neox) -> ()": rotary_embedding,
    "_C_cache_ops::reshape_and_cache_flash(Tensor key, Tensor value, Tensor! key_cache, Tensor! value_cache, "
    "Tensor slot_mapping, str kv_cache_dtype, Tensor k_scale, Tensor v_scale) -> ()": reshape_and_cache_flash,
    "_xpu_C::lora_shrink(Tensor inputs, Tensor[] lora_a_weights, Tensor! output_tensor, Tensor lora_indices, "
    "float scaling) -> ()": lora_shrink,
    "_xpu_C::lora_expand(Tensor inputs, Tensor[] lora_b_weights, Tensor! output_tensor, Tensor lora_indices, "
    "int offset_start, bool add_inputs) -> ()": lora_expand,
    "_xpu_C::int4_gemm_w4a16(Tensor A, Tensor B, Tensor? bias, Tensor B_scale, Tensor B_zp, int group_size, "
    "Tensor? g_idx) -> Tensor": int4_gemm_w4a16,
    "_xpu_C::fp8_gemm_w8a16(Tensor A, Tensor B, Tensor? B_scale_, Tensor? bias_) -> Tensor": fp8_gemm_w8a16,
    "_xpu_C::is_xe2_arch(int device_index=-1) -> bool": _is_architecture("bmg_g21", "bmg_g31", "lnl_m", "pvc"),
    "_xpu_C::is_xe3_arch(int device_index=-1) -> bool": _is_architecture("ptl_h", "ptl_u", "wcl"),
    **vllm_xpu_delta.SCHEMAS,
    **vllm_xpu_experts.SCHEMAS,
}


@functools.cache
def _register():
    return maths.register(SCHEMAS)


def install(monkeypatch, architecture="bmg_g21", head_sizes_left_out=()):
    _register()
    for name in (PACKAGE, f"{PACKAGE}._C", f"{PACKAGE}._xpu_C", f"{PACKAGE}._moe_C", FLASH):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
        sys.modules[name].__spec__ = ModuleSpec(name, None)
    sys.modules[PACKAGE].architecture = architecture
    vars(sys.modules[FLASH]).update(
        flash_attn_varlen_func=flash_attn_varlen_func,
        FA2_AVAILABLE=True,
        FA2_UNAVAILABLE_REASON=None,
        _warned_missing_configs=set(),
        launches=[],
        head_sizes_left_out=head_sizes_left_out,
    )
