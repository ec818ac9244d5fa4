"""Stands in for the XPU build of IPEX.

Checked against intel/intel-extension-for-pytorch at v2.8.10+xpu: llm/functional/fusions.py, llm/modules/mha_fusion.py,
transformers/models/xpu/fusions, and in csrc/gpu/aten/operators RMSNorm.cpp, AddNormFusion.cpp, TripleOps.cpp, Rope.cpp,
CacheOps.cpp, Punica.cpp, transformers/attention.cpp, and in xetla/kernels GEMM/sgmv.h, the limits of block loads in
include/common/utils/limitation.hpp and the dispatch in SDP. The `sink` argument is from the Python wrapper of
v2.10.10+xpu, which put it before the window.
"""

import functools
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import torch

from tests.support.stand_ins import maths
from tests.support.stand_ins.maths import dense, require

PACKAGE = "intel_extension_for_pytorch"
FEATURES = ("xetla", "xmx", "2d_block_array")  # sgmv needs them all


def rms_norm(hidden_states, weight, eps):
    return maths.normed(hidden_states, weight, eps)


def add_rms_norm(residual, x, weight, bias, eps, add_back=False):
    dense(x.dtype, residual=residual)  # upstream makes only x contiguous
    require(bias is None and residual.shape == x.shape, "the residual must match x")
    return maths.normed(residual.add_(x) if add_back else residual + x, weight, eps)


def silu_and_mul(x, out=None):
    if out is None:
        raise TypeError("upstream works out the width of a missing output as a float")
    maths.gate(x, out)
    return out


def gelu_and_mul(x, out, approximate="none"):
    require(approximate == "tanh", "not in the stand-in")
    maths.dense(x=x)
    maths.gate(x, out, maths.gelu_tanh)
    return out


def rotary_embedding_batched(positions, query, key, head_dim, cos_sin_cache, is_nexo_style, rotary_dim, offsets=None):
    require(offsets is None and cos_sin_cache.shape[1] == rotary_dim, "the table must be rotary_dim wide")
    require(query.dim() == key.dim() == 2, "the heads are counted from the last dimension")
    maths.dense_rows(query.dtype, query=query, key=key)
    for x in (query, key):
        maths.rotate(x.view(len(x), -1, head_dim), positions, cos_sin_cache, is_nexo_style)
    return query, key


def bgmv_shrink(inputs, lora_a_weights, output_tensor, lora_indices_tensor, scaling=1.0):
    """Adds to its output."""
    dense(torch.int64, lora_indices_tensor=lora_indices_tensor)
    dense(output_tensor=output_tensor)
    require(inputs.dtype == lora_a_weights.dtype, "the input must have the weights' dtype")
    require(output_tensor.shape == (len(inputs), lora_a_weights.shape[1]), "the output must be [tokens, rank]")
    rows, values = maths.products(inputs, lora_a_weights, lora_indices_tensor)
    output_tensor[rows] += (values * scaling).to(output_tensor.dtype)


def bgmv_expand_slice(
    inputs, lora_b_weights, output_tensor, lora_indices_tensor, slice_offset, slice_size, add_inputs=True
):
    dense(torch.int64, lora_indices_tensor=lora_indices_tensor)
    require(output_tensor.dtype == lora_b_weights.dtype, "the output must have the weights' dtype")
    require(slice_size == lora_b_weights.shape[1], "the slice must be as wide as the weights")
    maths.add_products(inputs, lora_b_weights, output_tensor, lora_indices_tensor, slice_offset, add_inputs)


def _indices_of_tokens(outputs, inputs, weights, starts, lengths, indices, batches, max_seq_len):
    """With sgmv's checks. A token in no segment gets -1."""
    xpu = sys.modules[PACKAGE].xpu
    require(xpu.has_xetla() and xpu.has_xmx() and xpu.has_2d_block_array(), "sgmv needs XMX and 2D block loads")
    dense(torch.int64, seq_start_locs=starts, seq_lens=lengths, lora_indices=indices)
    require(len(starts) == len(lengths) == len(indices) == batches, "there must be `batches` segments")
    require(lengths.max() <= max_seq_len and (starts + lengths).max() <= len(inputs), "a segment is too long")
    require(indices.min() >= 0, "sgmv reads an index as unsigned, so it does not skip -1")
    for matrix in (outputs, inputs, *weights):
        row_bytes = matrix.shape[1] * matrix.itemsize
        require(row_bytes >= 64 and row_bytes % 8 == 0, "a block load needs rows of 64 bytes or more, in units of 8")
        require(matrix.data_ptr() % 64 == 0, "a block load needs a matrix that starts on 64 bytes")
    of_tokens = torch.full([len(inputs)], -1)
    for start, length, index in zip(starts, lengths, indices, strict=True):
        of_tokens[start : start + length] = index
    return of_tokens


def sgmv_shrink(outputs, inputs, weights, starts, lengths, indices, batches, max_seq_len, scale):
    """Overwrites its output. Its wrapper is left out, as that waits for the device."""
    of_tokens = _indices_of_tokens(outputs, inputs, weights, starts, lengths, indices, batches, max_seq_len)
    outputs[of_tokens >= 0] = 0
    bgmv_shrink(inputs, weights, outputs, of_tokens, scale)


def sgmv_expand_with_slice(outputs, inputs, weights, starts, lengths, indices, batches, max_seq_len, offset, is_added):
    of_tokens = _indices_of_tokens(outputs, inputs, weights, starts, lengths, indices, batches, max_seq_len)
    require(inputs.dtype in (torch.float32, outputs.dtype), "the input must be fp32 or have the output's dtype")
    require(offset % 2 == 0, "a block of 16-bit numbers must start on an even column")
    bgmv_expand_slice(inputs, weights, outputs, of_tokens, offset, weights.shape[1], is_added)


@functools.cache
def _register():
    shared = "Tensor! outputs, Tensor inputs, Tensor weights, Tensor starts, Tensor lengths, Tensor indices"
    shared += ", int batches, int max_seq_len"
    return maths.register(
        {
            f"torch_ipex::sgmv_shrink({shared}, float scale) -> ()": sgmv_shrink,
            f"torch_ipex::sgmv_expand_with_slice({shared}, int offset, bool is_added) -> ()": sgmv_expand_with_slice,
        }
    )


class PagedAttention:
    """Leaves out `reshape_and_cache` and the single-query kernel, whose cache has another layout on an XPU."""

    @classmethod
    def reshape_and_cache_flash(
        cls, key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype="auto", k_scale=1.0, v_scale=1.0
    ):
        require(kv_cache_dtype == "auto", "the stand-in has no fp8")
        require(slot_mapping.dtype in (torch.int32, torch.int64), "slots must be int32 or int64")
        maths.store(key, value, key_cache, value_cache, slot_mapping)

    @classmethod
    def flash_attn_varlen_func(
        cls, output, query, key_cache, value_cache, cu_seqlens_q, cu_seqlens_kv, max_seqlen_q, max_seqlen_kv, scale,
        is_cusal, block_tables, alibi_slopes, sink=None, window_size_left=-1, window_size_right=-1,
        kv_cache_dtype="auto", k_scale=1.0, v_scale=1.0, softcap=-1.0,
    ):  # fmt: skip
        require((alibi_slopes, sink, kv_cache_dtype, softcap) == (None, None, "auto", -1), "not in the stand-in")
        dense(query=query)
        dense(torch.int32, cu_seqlens_kv=cu_seqlens_kv)
        block_size, head_size = key_cache.shape[1], query.shape[2]
        require(block_size in (16, 32, 64, 128), "no kernel has this block size")
        require(head_size <= (256 if block_size < 64 else 512), "no kernel has this head size")
        if block_size * block_tables.shape[1] > max_seqlen_kv:
            block_tables = block_tables[:, : (max_seqlen_kv + block_size - 1) // block_size].contiguous()
        maths.attend(
            output, query, key_cache, value_cache, cu_seqlens_q, cu_seqlens_kv.diff(), max_seqlen_q, max_seqlen_kv,
            block_tables, scale, is_cusal, window_size_left, window_size_right,
        )  # fmt: skip
        return output


def install(monkeypatch, folder, version=None, lacks=None):
    """Makes it the installed IPEX: by default, the release that belongs to this torch."""
    version = version or ".".join(torch.__version__.split(".")[:2]) + ".10+xpu"
    metadata = folder / f"{PACKAGE}-{version}.dist-info/METADATA"
    metadata.parent.mkdir()
    metadata.write_text(f"Metadata-Version: 2.1\nName: {PACKAGE}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(folder)
    _register()

    functions = (rms_norm, add_rms_norm, silu_and_mul, rotary_embedding_batched, bgmv_shrink, bgmv_expand_slice)
    functions += (gelu_and_mul,)
    ipex = ModuleType(PACKAGE)
    ipex.__spec__ = ModuleSpec(PACKAGE, None)
    ipex.has_xpu, ipex.has_cpu = lambda: True, lambda: False
    ipex.xpu = SimpleNamespace(**{f"has_{name}": lambda device=0, *, name=name: name != lacks for name in FEATURES})
    ipex.llm = SimpleNamespace(
        functional=SimpleNamespace(**{function.__name__: function for function in functions}),
        modules=SimpleNamespace(PagedAttention=PagedAttention),
    )
    monkeypatch.setitem(sys.modules, PACKAGE, ipex)
