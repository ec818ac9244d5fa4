"""A backend that runs each call twice, by the chosen kernel and by the reference in float32, and notes the gap.

Both get the same inputs, so no error adds to another, and the one that is found belongs to that operation.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from xpuray_kernels.backends.reference import ReferenceBackend
from xpuray_kernels.ops import interface as ops
from xpuray_kernels.ops.delta import Accepted, DeltaWeights, States
from xpuray_kernels.ops.encoder import Gelu, Spans
from xpuray_kernels.ops.experts import Experts
from xpuray_kernels.ops.interface import Batch, CacheShape, Kernels, KVCache
from xpuray_kernels.ops.quantized import QuantizedWeight
from xpuray_kernels.out_of_memory import is_out_of_memory

T = TypeVar("T")

_SHORT_ROW = 0.25  # of the median length. Terms have cancelled in a shorter row, and their roundings have not.


class KernelError(RuntimeError):
    """The chosen kernel raised the error that is this one's cause."""

    def __init__(self, operation: str) -> None:
        super().__init__(operation)
        self.operation = operation


class ComparingBackend(
    ops.Norm, ops.Activation, ops.Rope, ops.Attention, ops.Linear, ops.QuantizedLinear, ops.Mixture, ops.DeltaNet,
    ops.Encoder,
):  # fmt: skip
    """It returns the chosen kernel's results. Adapters and sampling are not compared."""

    name = "comparing"

    def __init__(self, kernels: Kernels) -> None:
        self._chosen = kernels
        self._reference = ReferenceBackend()
        self._caches: dict[int, KVCache] = {}  # the reference's twin of the latest cache, by that one's id
        self._states: dict[int, States] = {}
        self._gaps: dict[str, list[Tensor]] = {}

    @property
    def kernels(self) -> Kernels:
        """For the layers to call. If kept, it would be a cycle, and the twins would take memory from the cache."""
        return Kernels.all_from(self, self._reference)

    @property
    def errors(self) -> dict[str, float]:
        """For each operation, the largest distance of a token's result from the reference, relative to its length."""
        return {operation: float(torch.stack(gaps).max()) for operation, gaps in self._gaps.items()}

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        expected = self._reference.rms_norm(x.float(), weight.float(), eps)
        with _blaming("norm"):
            return self._note("norm", self._chosen.norm.rms_norm(x, weight, eps), expected)

    def norm_query_and_key(
        self, query: Tensor, key: Tensor, query_weight: Tensor, key_weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        weights = query_weight.float(), key_weight.float()
        expected = self._reference.norm_query_and_key(query.float(), key.float(), *weights, eps)
        with _blaming("norm"):
            query, key = self._chosen.norm.norm_query_and_key(query, key, query_weight, key_weight, eps)
            return self._note("norm", query, expected[0]), self._note("norm", key, expected[1])

    def norm_query_key_and_value(
        self, query: Tensor, key: Tensor, value: Tensor, query_weight: Tensor, key_weight: Tensor,
        value_weight: Tensor, eps: float,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        inputs, weights = (query, key, value), (query_weight, key_weight, value_weight)
        expected = [self._reference.rms_norm(x.float(), w.float(), eps) for x, w in zip(inputs, weights, strict=True)]
        with _blaming("norm"):
            normed = self._chosen.norm.norm_query_key_and_value(*inputs, *weights, eps)
            for actual, standard in zip(normed, expected, strict=True):
                self._note("norm", actual, standard)
            return normed

    def sandwich_norm(
        self, x: Tensor, x_weight: Tensor, residual: Tensor, weight: Tensor, eps: float, scale: Tensor | None = None
    ) -> Tensor:
        total = _wide(residual)
        expected = self._reference.sandwich_norm(x.float(), x_weight.float(), total, weight.float(), eps, scale)
        with _blaming("norm"):
            normed = self._chosen.norm.sandwich_norm(x, x_weight, residual, weight, eps, scale)
            self._note("norm", residual, total)
            return self._note("norm", normed, expected)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        total = _wide(residual)
        expected = self._reference.add_rms_norm(x.float(), total, weight.float(), eps)
        with _blaming("norm"):
            normed = self._chosen.norm.add_rms_norm(x, residual, weight, eps)
            self._note("norm", residual, total)
            return self._note("norm", normed, expected)

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        expected = self._reference.gated_silu(gate_up.float())
        with _blaming("activation"):
            return self._note("activation", self._chosen.activation.gated_silu(gate_up), expected)

    def gated_gelu(self, gate_up: Tensor) -> Tensor:
        expected = self._reference.gated_gelu(gate_up.float())
        with _blaming("activation"):
            return self._note("activation", self._chosen.activation.gated_gelu(gate_up), expected)

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        expected = self._reference.soft_cap(_wide(logits), cap)
        with _blaming("activation"):
            return self._note("activation", self._chosen.activation.soft_cap(logits, cap), expected)

    def rope(self, query: Tensor, key: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
        expected = _wide(query), _wide(key)
        self._reference.rope(*expected, positions, cos_sin)
        with _blaming("rope"):
            self._chosen.rope.rope(query, key, positions, cos_sin)
            self._note("rope", query, expected[0])
            self._note("rope", key, expected[1])

    def allocate_cache(self, shape: CacheShape, num_pages: int, block_size: int, device: torch.device) -> KVCache:
        with _blaming("attention"):
            cache = self._chosen.attention.allocate_cache(shape, num_pages, block_size, device)
        wide = shape if shape.is_fp8 else replace(shape, dtype=torch.float32)
        self._caches = {id(cache): self._reference.allocate_cache(wide, num_pages, block_size, device)}
        return cache

    def write_cache(self, key: Tensor, value: Tensor, cache: KVCache, slots: Tensor) -> None:
        self._reference.write_cache(key.float(), value.float(), self._caches[id(cache)], slots)
        with _blaming("attention"):
            self._chosen.attention.write_cache(key, value, cache, slots)

    def rope_and_write_cache(
        self, query: Tensor, key: Tensor, value: Tensor, cos_sin: Tensor, cache: KVCache, batch: Batch
    ) -> None:
        """The last bit of a large key moves its score far. So a fused kernel gets turns that need no rounding."""
        if not self._chosen.fuses_rope:
            self.rope(query, key, batch.positions, cos_sin)
            self.write_cache(key, value, cache, batch.slots)
            return
        self.rope(query.clone(), key.clone(), batch.positions, cos_sin)
        turns = _quarter_turns(cos_sin)
        expected = _wide(query), _wide(key)
        self._reference.rope(*expected, batch.positions, turns)
        self._reference.write_cache(expected[1], value.float(), self._caches[id(cache)], batch.slots)
        with _blaming("attention"):
            self._chosen.attention.rope_and_write_cache(query, key, value, turns, cache, batch)
            self._note("attention", query, expected[0])

    def attend(
        self, query: Tensor, cache: KVCache, batch: Batch, scale: float, window: int | None,
        sinks: Tensor | None = None, soft_cap: float | None = None,
    ) -> Tensor:  # fmt: skip
        options = scale, window, sinks, soft_cap
        expected = self._reference.attend(query.float(), self._caches[id(cache)], _afresh(batch), *options)
        with _blaming("attention"):
            return self._note("attention", self._chosen.attention.attend(query, cache, batch, *options), expected)

    def pack_weight(self, weight: Tensor, bias: Tensor | None) -> Any:
        with _blaming("linear"):
            return _Pair((_copy(weight), _copy(bias)), self._chosen.linear.pack_weight(weight, bias))

    def linear(self, x: Tensor, packed: Any) -> Tensor:
        (weight, bias), chosen = (packed.plain, packed.chosen) if isinstance(packed, _Pair) else (packed, packed)
        expected = self._reference.linear(x.float(), (weight.float(), None if bias is None else bias.float()))
        with _blaming("linear"):
            return self._note("linear", self._chosen.linear.linear(x, chosen), expected)

    def pack_quantized(self, weight: QuantizedWeight, bias: Tensor | None) -> Any:
        plain = _copy(weight), None if bias is None else _wide(bias)
        with _blaming("quantized"):
            return _Pair(plain, self._chosen.quantized.pack_quantized(weight, bias))

    def quantized_linear(self, x: Tensor, packed: Any) -> Tensor:
        expected = self._reference.quantized_linear(x.float(), packed.plain)
        with _blaming("quantized"):
            return self._note("quantized", self._chosen.quantized.quantized_linear(x, packed.chosen), expected)

    def pack_experts(self, mixture: Experts) -> Any:
        with _blaming("experts"):
            return _Pair(_copy(mixture), self._chosen.experts.pack_experts(mixture))

    def mix_experts(self, x: Tensor, router_logits: Tensor, packed: Any) -> Tensor:
        expected = self._reference.mix_experts(x.float(), router_logits.float(), packed.plain)
        with _blaming("experts"):
            return self._note("experts", self._chosen.experts.mix_experts(x, router_logits, packed.chosen), expected)

    def delta_net(self, projected: Tensor, weights: DeltaWeights, states: States, batch: Batch) -> Tensor:
        if id(states) not in self._states:
            slots, logged = len(states.conv), len(states.logged_inputs)
            own = States.allocate(weights.shape, slots, torch.float32, projected.device, logged)
            self._states = {id(states): own}
        expected = self._reference.delta_net(projected.float(), weights, self._states[id(states)], _afresh(batch))
        with _blaming("delta"):
            return self._note("delta", self._chosen.delta.delta_net(projected, weights, states, batch), expected)

    def accept_tokens(self, weights: DeltaWeights, states: States, accepted: Accepted) -> None:
        """An error here shows in the step that next reads the slots."""
        self._reference.accept_tokens(weights, self._states[id(states)], accepted)
        with _blaming("delta"):
            self._chosen.delta.accept_tokens(weights, states, accepted)

    def pack_projection(self, weight: Tensor, bias: Tensor | None) -> Any:
        plain = _wide(weight), None if bias is None else _wide(bias)
        with _blaming("encoder"):
            return _Pair(plain, self._chosen.encoder.pack_projection(weight, bias))

    def project(self, x: Tensor, packed: Any, activation: Gelu | None = None) -> Tensor:
        expected = self._reference.project(x.float(), packed.plain, activation)
        with _blaming("encoder"):
            return self._note("encoder", self._chosen.encoder.project(x, packed.chosen, activation), expected)

    def add_layer_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        expected = self._reference.add_layer_norm(_wide(x), residual, weight.float(), bias.float(), eps)
        with _blaming("encoder"):
            return self._note("encoder", self._chosen.encoder.add_layer_norm(x, residual, weight, bias, eps), expected)

    def attend_both_ways(self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float) -> Tensor:
        expected = self._reference.attend_both_ways(query.float(), key.float(), value.float(), spans, scale)
        with _blaming("encoder"):
            actual = self._chosen.encoder.attend_both_ways(query, key, value, spans, scale)
            return self._note("encoder", actual, expected)

    def _note(self, operation: str, actual: Tensor, expected: Tensor) -> Tensor:
        """A token whose right result the dtype cannot hold says nothing of the kernel."""
        rows = expected.flatten(1)
        counts = rows.to(actual.dtype).isfinite().all(dim=1)
        lengths = rows.norm(dim=1).nan_to_num(0, 0)
        gaps = (actual.flatten(1) - rows).norm(dim=1) / lengths.clamp(min=_SHORT_ROW * lengths.median() + 1e-20)
        self._gaps.setdefault(operation, []).append(gaps.nan_to_num(torch.inf, torch.inf).where(counts, 0).max())
        return actual


@dataclass(frozen=True)
class _Pair:
    """A weight as it was loaded, and as the chosen kernel has packed it."""

    plain: Any
    chosen: Any


@contextmanager
def _blaming(operation: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise KernelError(operation) from error


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.float32, copy=True)


def _copy(value: T) -> T:
    """Packing may overwrite what it is given."""
    if isinstance(value, Tensor):
        return cast(T, value.clone())
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{field.name: _copy(getattr(value, field.name)) for field in fields(value)})
    return value


def _afresh(batch: Batch) -> Batch:
    return replace(batch, scratch={})


def _quarter_turns(cos_sin: Tensor) -> Tensor:
    """The nearest rotations that only swap elements and change their signs."""
    cos, sin = cos_sin.chunk(2, dim=1)
    keeps = cos.abs() >= sin.abs()
    return torch.cat((cos.sign() * keeps, sin.sign() * ~keeps), dim=1)
