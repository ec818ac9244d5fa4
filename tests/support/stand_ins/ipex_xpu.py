"""Stands in for the XPU build of IPEX.

Checked against intel/intel-extension-for-pytorch at v2.8.10+xpu: llm/functional/fusions.py, llm/modules/mha_fusion.py,
transformers/models/xpu/fusions, and in csrc/gpu/aten/operators RMSNorm.cpp, AddNormFusion.cpp, TripleOps.cpp, Rope.cpp,
CacheOps.cpp, transformers/attention.cpp and the dispatch in xetla/kernels/SDP. The `sink` argument is from the Python
wrapper of v2.10.10+xpu, which put it before the window.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import torch

from tests.support.stand_ins import maths
from tests.support.stand_ins.maths import dense, require

PACKAGE = "intel_extension_for_pytorch"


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


def rotary_embedding_batched(positions, query, key, head_dim, cos_sin_cache, is_nexo_style, rotary_dim, offsets=None):
    require(offsets is None and cos_sin_cache.shape[1] == rotary_dim, "the table must be rotary_dim wide")
    require(query.dim() == key.dim() == 2, "the heads are counted from the last dimension")
    maths.dense_rows(query.dtype, query=query, key=key)
    for x in (query, key):
        maths.rotate(x.view(len(x), -1, head_dim), positions, cos_sin_cache, is_nexo_style)
    return query, key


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


def install(monkeypatch, folder, version=None):
    """Makes it the installed IPEX: by default, the release that belongs to this torch."""
    version = version or ".".join(torch.__version__.split(".")[:2]) + ".10+xpu"
    metadata = folder / f"{PACKAGE}-{version}.dist-info/METADATA"
    metadata.parent.mkdir()
    metadata.write_text(f"Metadata-Version: 2.1\nName: {PACKAGE}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(folder)

    functions = (rms_norm, add_rms_norm, silu_and_mul, rotary_embedding_batched)
    ipex = ModuleType(PACKAGE)
    ipex.__spec__ = ModuleSpec(PACKAGE, None)
    ipex.has_xpu, ipex.has_cpu = lambda: True, lambda: False
    ipex.llm = SimpleNamespace(
        functional=SimpleNamespace(**{function.__name__: function for function in functions}),
        modules=SimpleNamespace(PagedAttention=PagedAttention),
    )
    monkeypatch.setitem(sys.modules, PACKAGE, ipex)
