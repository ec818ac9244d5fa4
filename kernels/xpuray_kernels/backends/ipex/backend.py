"""The IPEX backend. Its two builds name arguments differently, so those that both have go by position."""

import importlib.metadata
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from xpuray_kernels.backends.ipex import arguments, pages
from xpuray_kernels.backends.ipex.punica import CpuPunica, Punica, XpuPunica
from xpuray_kernels.ops.interface import (
    Activation,
    Batch,
    CacheShape,
    KVCache,
    Norm,
    RopeThenWrite,
    UnsupportedError,
    require_plain_attention,
)

_PACKAGE = "intel_extension_for_pytorch"
_XPU_BLOCK_SIZES = (16, 32, 64, 128)
# It serves other sizes by padding a copy of the cache in every call, which also waits for the device.
_XPU_HEAD_SIZES = (64, 128, 192, 256)
# The CPU's decode kernel splits a context into parts of this length, and overruns a buffer if a page is longer.
_CPU_PARTITION = 128


class _IpexBackend(Norm, RopeThenWrite, Punica):
    """What the two builds share."""

    name = "ipex"

    def __init__(self, device: torch.device) -> None:
        self._ipex = ipex = _import_ipex(device)
        self._functional, self._paged = ipex.llm.functional, ipex.llm.modules.PagedAttention

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        normed: Tensor = self._functional.rms_norm(x, weight, eps)
        return normed

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        with arguments.written_back(residual, residual.contiguous()) as total:
            normed: Tensor = self._functional.add_rms_norm(total, x, weight, None, eps, True)
        return normed

    def write_cache(self, key: Tensor, value: Tensor, cache: KVCache, slots: Tensor) -> None:
        key, value = arguments.adjacent_heads(key), arguments.adjacent_heads(value)
        self._paged.reshape_and_cache_flash(key, value, cache.keys, cache.values, slots.contiguous())

    def _attend_from(
        self, first: int, tables: Tensor, output: Tensor, query: Tensor, cache: KVCache, batch: Batch, scale: float,
        window: int | None,
    ) -> None:  # fmt: skip
        """Variable-length attention, for the sequences from `first` on."""
        scratch, entry = batch.lasting_scratch, (self.name, "sequences", first, cache.block_size, window)
        if entry not in scratch:
            longest = arguments.longest_context(batch, cache)
            context_starts = functional.pad(batch.context_lens[first:].cumsum(0, dtype=torch.int32), (1, 0))
            lengths = batch.query_starts[first:] - first, context_starts, max(batch.host_query_lens[first:]), longest
            # The XPU build would cut the tables to this width in every layer.
            scratch[entry] = lengths, tables[first:, : -(-longest // cache.block_size)].contiguous()
        lengths, tables = scratch[entry]
        left, right = arguments.window_sides(batch, window)
        self._paged.flash_attn_varlen_func(
            output[first:], query[first:], cache.keys, cache.values, *lengths, scale, batch.is_causal, tables, None,
            window_size_left=left, window_size_right=right,
        )  # fmt: skip


class IpexXpuBackend(_IpexBackend, XpuPunica, Activation):
    # No torch that IPEX works with has XPU graphs, and its attention uses the random generator on the host.
    capturable = False

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        xpu, index = self._ipex.xpu, device.index or 0
        self._has_sgmv = xpu.has_xetla() and xpu.has_xmx(index) and xpu.has_2d_block_array(index)

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        output = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
        self._functional.silu_and_mul(gate_up, output)
        return output

    def gated_gelu(self, gate_up: Tensor) -> Tensor:
        output = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
        self._functional.gelu_and_mul(gate_up.contiguous(), output, "tanh")
        return output

    def rope(self, query: Tensor, key: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
        size, table = query.shape[2], arguments.rounded_table(cos_sin, query.dtype)
        with (
            arguments.written_back(query, arguments.adjacent_heads(query)) as queries,
            arguments.written_back(key, arguments.adjacent_heads(key)) as keys,
        ):
            self._functional.rotary_embedding_batched(
                positions.contiguous(), queries.flatten(1), keys.flatten(1), size, table, True, size
            )

    def allocate_cache(self, shape: CacheShape, num_pages: int, block_size: int, device: torch.device) -> KVCache:
        _refuse_fp8(shape)
        if block_size not in _XPU_BLOCK_SIZES:
            raise UnsupportedError(f"its attention takes a --block-size of 16, 32, 64 or 128, not {block_size}")
        if shape.head_size not in _XPU_HEAD_SIZES:
            raise UnsupportedError(f"its attention takes a head size of 64, 128, 192 or 256, not {shape.head_size}")
        return arguments.allocate_xpu_cache(shape, num_pages, block_size, device)

    def attend(
        self, query: Tensor, cache: KVCache, batch: Batch, scale: float, window: int | None,
        sinks: Tensor | None = None, soft_cap: float | None = None,
    ) -> Tensor:  # fmt: skip
        """The decode kernel would need another cache layout."""
        require_plain_attention(batch, sinks, soft_cap)
        query, output = query.contiguous(), query.new_empty(query.shape)
        tables = pages.clean(cache, batch, window, query.dtype, self.write_cache)
        self._attend_from(0, tables, output, query, cache, batch, scale, window)
        return output


class IpexCpuBackend(_IpexBackend, CpuPunica):
    """It has no activation kernel: its silu_mul is plain torch that compiles itself in mid-step."""

    def rope(self, query: Tensor, key: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
        _rotate_on_cpu(query, key, _sin_cos(positions, cos_sin))

    def allocate_cache(self, shape: CacheShape, num_pages: int, block_size: int, device: torch.device) -> KVCache:
        _refuse_fp8(shape)
        keys = torch.empty(num_pages, shape.num_kv_heads, block_size, shape.head_size, dtype=shape.dtype, device=device)
        return KVCache(keys, torch.empty_like(keys), block_size)

    def rope_and_write_cache(
        self, query: Tensor, key: Tensor, value: Tensor, cos_sin: Tensor, cache: KVCache, batch: Batch
    ) -> None:
        if batch.host_context_lens is None:
            super().rope_and_write_cache(query, key, value, cos_sin, cache, batch)
            return
        entry = (self.name, "rotation", cos_sin.data_ptr())
        if entry not in batch.scratch:
            batch.scratch[entry] = _sin_cos(batch.positions, cos_sin), batch.slots.int()
        sin_cos, slots = batch.scratch[entry]
        _rotate_on_cpu(query, key, sin_cos)
        self.write_cache(key, value, cache, slots)

    def attend(
        self, query: Tensor, cache: KVCache, batch: Batch, scale: float, window: int | None,
        sinks: Tensor | None = None, soft_cap: float | None = None,
    ) -> Tensor:  # fmt: skip
        require_plain_attention(batch, sinks, soft_cap)
        if window == 1:
            raise UnsupportedError("its attention on a CPU takes a window of one token for no window")
        query, output = arguments.adjacent_heads(query), query.new_empty(query.shape)
        # Under a window, the decode kernel counts each part that it skips as a score of 0, and so loses heads whose
        # scores are all far below that.
        suits_decode_kernel = window is None and cache.block_size <= _CPU_PARTITION and batch.decode_width == 1
        first = batch.num_decodes if suits_decode_kernel else 0
        if first:
            self._decode(output[:first], query[:first], cache, batch, scale)
        if first < len(query):
            self._attend_from(first, batch.page_tables, output, query, cache, batch, scale, window)
        return output

    def _decode(self, output: Tensor, query: Tensor, cache: KVCache, batch: Batch, scale: float) -> None:
        count, lengths = len(query), batch.host_context_lens
        longest = max(lengths[:count]) if lengths else arguments.longest_context(batch, cache)
        entry = (self.name, "head mapping", query.shape[1], cache.keys.shape[1])
        if entry not in batch.scratch:
            group = query.shape[1] // cache.keys.shape[1]
            batch.scratch[entry] = torch.arange(query.shape[1], dtype=torch.int32) // group
        # Four sequences that begin with the same page, as a shared prefix or padding does, are taken for a beam
        # search, whose kernel then fails. A window rules that kernel out, and this one hides nothing.
        self._paged.single_query_cached_kv_attention(
            output, query, cache.keys, cache.values, batch.scratch[entry], scale,
            batch.page_tables[:count].contiguous(), batch.context_lens[:count].contiguous(), cache.block_size, longest,
            None, window_size=longest,
        )  # fmt: skip


def _refuse_fp8(shape: CacheShape) -> None:
    if shape.is_fp8:
        raise UnsupportedError("its attention does not take --kv-cache-dtype fp8")


def _sin_cos(positions: Tensor, cos_sin: Tensor) -> Tensor:
    return cos_sin.index_select(0, positions).roll(cos_sin.shape[1] // 2, dims=1)


def _rotate_on_cpu(query: Tensor, key: Tensor, sin_cos: Tensor) -> None:
    """The kernel can take a view for a fused projection and read past its end, so it is given a copy."""
    both = torch.cat((query, key), dim=1)
    _, heads, size = both.shape
    first_row = torch.zeros(1, dtype=torch.int64)  # from which each token takes the next
    rotated = torch.ops.torch_ipex.rotary_position_embedding(
        both[None], sin_cos, first_row, heads, size, size // 2, size
    )
    query.copy_(rotated[0][0, :, : query.shape[1]])
    key.copy_(rotated[0][0, :, query.shape[1] :])


def _import_ipex(device: torch.device) -> Any:
    try:
        version = importlib.metadata.version(_PACKAGE)
    except importlib.metadata.PackageNotFoundError:
        raise UnsupportedError(f"{_PACKAGE} is not installed") from None
    # On this mismatch the import calls os._exit.
    if _minor(version) != _minor(torch.__version__):
        raise UnsupportedError(
            f"IPEX {version} needs torch {_minor(version)}, and this is torch {torch.__version__}; "
            f"install torch {_minor(version)}, or uninstall IPEX"
        )
    try:
        ipex = importlib.import_module(_PACKAGE)
    except Exception as error:  # its native libraries, and its patches to transformers, fail in many ways
        raise UnsupportedError(f"IPEX {version} does not load ({type(error).__name__}: {error})") from error
    # Only the XPU build has has_cpu and has_xpu.
    if not getattr(ipex, f"has_{device.type}", lambda: device.type == "cpu")():
        raise UnsupportedError(f"IPEX {version} has no {device.type} kernels; install its {device.type.upper()} build")
    return ipex


def _minor(version: str) -> str:
    return ".".join(version.split(".")[:2])
