"""A Protocol for each operation, and the set of backends that a model computes with.

No operation waits for the device or reads a device value on the host, so a graph can record any of them. One that
cannot be done rightly for its arguments raises `UnsupportedError`. Activations may be views: the last
dimension is contiguous, and the others have any stride.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol, cast, get_type_hints, runtime_checkable

import torch
from torch import Tensor

from xpuray_kernels.ops.candidates import Place
from xpuray_kernels.ops.delta import Accepted, DeltaWeights, States
from xpuray_kernels.ops.encoder import Gelu, Spans
from xpuray_kernels.ops.experts import Experts
from xpuray_kernels.ops.lora import LoraWeights, Routing
from xpuray_kernels.ops.quantized import QuantizedWeight

OPERATIONS = ("norm", "activation", "rope", "attention", "linear", "sample")  # every decoder needs these
OPTIONAL_OPERATIONS = ("lora", "quantized", "experts", "delta", "encoder")


class UnsupportedError(RuntimeError):
    """A backend cannot work on this device, or with this dtype or shape. The message says why."""


@dataclass(frozen=True)
class CacheShape:
    """One layer's keys and values on one rank."""

    num_kv_heads: int
    head_size: int
    dtype: torch.dtype  # the model's, or float8_e4m3fn: then values are stored unscaled, and saturate

    @property
    def is_fp8(self) -> bool:
        return self.dtype == torch.float8_e4m3fn

    @property
    def stored_dtype(self) -> torch.dtype:
        """FP8 is held as its bits, since most devices and most of torch's operations do not know it."""
        return torch.uint8 if self.is_fp8 else self.dtype

    def page_bytes(self, block_size: int) -> int:
        return 2 * block_size * self.num_kv_heads * self.head_size * self.dtype.itemsize


@dataclass(frozen=True)
class KVCache:
    """One layer's pages, in the layout of the backend that allocated them."""

    keys: Tensor
    values: Tensor
    block_size: int
    group: int = 0  # whose page table names them


@dataclass(frozen=True)
class Batch:
    """The sequences of one step, their new tokens laid end to end.

    The first `num_decodes` sequences have `decode_width` new tokens each, and the rest have one or more. A width over
    1 is for steps of decodes alone. Under a graph `host_context_lens` is None, as the lengths change between replays,
    and all are decodes or none is. If none is, `host_query_lens` are only upper bounds, the last sequences may have no
    tokens, and a delta net may be given rows after the last sequence's, whose results are not defined.

    Padding is a sequence with no earlier context, whose table names page 0 throughout. Table entries past a sequence's
    context name any valid page, and slots past it may hold anything, NaN included. No other sequence has tokens in
    those slots, so attention may overwrite them.
    """

    positions: Tensor  # [tokens] int64
    slots: Tensor  # [tokens] int64: page * block_size + offset
    page_tables: Tensor  # [sequences, pages] int32
    query_starts: Tensor  # [sequences + 1] int32
    context_lens: Tensor  # [sequences] int32, the new tokens included
    num_decodes: int
    host_query_lens: list[int]
    host_context_lens: list[int] | None
    routing: Routing | None = None  # if any token has an adapter
    state_slots: Tensor | None = None  # [sequences] int64, if the model has states; all padding shares one
    other_groups: tuple[tuple[Tensor, Tensor], ...] = ()  # `slots` and `page_tables` of the cache groups from 1 on
    decode_width: int = 1
    is_tentative: bool = False  # states stay as they are until `accept_tokens`; only decodes with earlier context
    is_causal: bool = True  # otherwise each of a decode's new tokens sees all of them
    prefixes: "Prefixes | None" = None  # for the layers with states; backends ignore it
    # [tokens] int32 or int64, never under a graph: each token sees the positions before its end. That is its own + 1,
    # or for a prompt's image that attends both ways, the end of the image, which lies within the new tokens.
    visible_ends: Tensor | None = None
    # The next three are for the layers, and backends ignore them. After an image, RoPE may not go by `positions`.
    rope_rows: Tensor | None = None  # [tokens] int64: each token's row of the rotation table
    rope_table: Tensor | None = None  # in place of the model's, never under a graph
    image_rows: tuple[Tensor, Tensor] | None = None  # never under a graph: tokens, and what replaces their embeddings
    scratch: dict[Any, Any] = field(default_factory=dict)  # what a backend works out once for all layers

    @property
    def lasting_scratch(self) -> dict[Any, Any]:
        """Under a graph nothing is kept: work remembered from a warm-up run would be missing from the recording."""
        return {} if self.host_context_lens is None else self.scratch

    def of_group(self, group: int) -> "Batch":
        """As the layers of one cache group see it. Backends get only such batches."""
        if not group:
            return self
        if (entry := ("group", group, self.is_causal)) not in self.scratch:
            slots, tables = self.other_groups[group - 1]
            self.scratch[entry] = replace(self, slots=slots, page_tables=tables, other_groups=(), scratch={})
        own: Batch = self.scratch[entry]
        return own

    def without_visible_ends(self) -> "Batch":
        """For the layers in which an image attends as text does."""
        if self.visible_ends is None:
            return self
        if "without visible ends" not in self.scratch:
            self.scratch["without visible ends"] = replace(self, visible_ends=None, scratch={})
        causal: Batch = self.scratch["without visible ends"]
        return causal

    def token_by_token(self) -> "Batch":
        """For attention that takes one token for each decode: each new token as a sequence of its own.

        Where the batch is not causal, this does not suit a window, which would count back from the last new token.
        """
        if (width := self.decode_width) == 1:
            return self
        if "token by token" not in (scratch := self.lasting_scratch):
            count, lengths = len(self.positions), self.host_context_lens
            unseen = range(width - 1, -1, -1) if self.is_causal else [0] * width
            ends = self.positions + 1 if self.is_causal else self.context_lens.repeat_interleave(width)
            scratch["token by token"] = Batch(
                self.positions,
                self.slots,
                self.page_tables.repeat_interleave(width, dim=0),
                torch.arange(count + 1, dtype=torch.int32, device=self.positions.device),
                ends.int(),
                num_decodes=count,
                host_query_lens=[1] * count,
                host_context_lens=lengths and [length - later for length in lengths for later in unseen],
            )
        single: Batch = scratch["token by token"]
        return single

    def with_host_lengths(self) -> "Batch":
        """For a backend on the CPU, where the lengths of a graph's prompts are at hand."""
        if self.host_context_lens is not None or self.num_decodes:
            return self
        counts = [count for count in self.query_starts.diff().tolist() if count]
        lengths = self.context_lens[: len(counts)].tolist()
        return replace(self, host_query_lens=counts, host_context_lens=lengths, scratch={})

    def require_state_slots(self) -> Tensor:
        if self.state_slots is None:
            raise ValueError("A delta-net layer needs the slot of each sequence. Set the batch's state_slots.")
        return self.state_slots


@dataclass(frozen=True)
class Prefixes:
    """The first tokens of some of a step's sequences, after which a state is to be saved.

    They are computed once more, as sequences of their own whose slots hold a copy of the state before the step.
    """

    tokens: Tensor  # their indices in the step
    batch: Batch


@dataclass(frozen=True)
class SamplingInputs:
    """How to sample one token from each row of logits. All are [rows].

    The token is the argmax of logit / temperature + Gumbel noise over the tokens that the filters keep. The noise is
    a function of seed, position and token id alone, and the same in every backend. Filters apply after temperature in
    the order min_p, top_k, top_p, each on the distribution that the one before left, and ties are kept together.
    """

    temperature: Tensor  # float32; 0 is greedy, and takes the lowest id among equals
    top_p: Tensor  # float32; 1 keeps all
    top_k: Tensor  # int32; 0 keeps all
    min_p: Tensor  # float32; 0 keeps all
    seeds: Tensor  # int64, not negative
    positions: Tensor  # int64


class Backend(Protocol):
    """A backend is a class that inherits the Protocol of each operation that it has kernels for."""

    name: str
    replays_prompts: bool = False  # whether its attention and its delta net take prompts under a graph

    @property
    def operations(self) -> tuple[str, ...]:
        return tuple(name for name, protocol in get_type_hints(Kernels).items() if protocol in type(self).__mro__)


class Norm(Backend, Protocol):
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """A new tensor, normalised over the last dimension. `x` is [tokens, hidden] or [tokens, heads, head_size]."""

    def norm_query_and_key(
        self, query: Tensor, key: Tensor, query_weight: Tensor, key_weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """`rms_norm` of both, each [tokens, heads, head_size], for backends that can do them at once."""
        return self.rms_norm(query, query_weight, eps), self.rms_norm(key, key_weight, eps)

    def norm_query_key_and_value(
        self, query: Tensor, key: Tensor, value: Tensor, query_weight: Tensor, key_weight: Tensor,
        value_weight: Tensor, eps: float,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        """Likewise of all three. `value` may be the same view as `key`."""
        queries, keys = self.norm_query_and_key(query, key, query_weight, key_weight, eps)
        return queries, keys, self.rms_norm(value, value_weight, eps)

    def sandwich_norm(
        self, x: Tensor, x_weight: Tensor, residual: Tensor, weight: Tensor, eps: float, scale: Tensor | None = None
    ) -> Tensor:
        """`add_rms_norm` of the norm of `x`, as a new tensor. `scale` has one element, and multiplies the sum."""
        x = self.rms_norm(x, x_weight, eps)
        if scale is None:
            return self.add_rms_norm(x, residual, weight, eps)
        return self.rms_norm(residual.add_(x).mul_(scale), weight, eps)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Adds `x` to `residual` in place and returns the norm of the sum. It may overwrite `x`."""


class Activation(Backend, Protocol):
    def gated_silu(self, gate_up: Tensor) -> Tensor:
        """silu(gate) * up, where `gate_up` is [tokens, 2 * width] with the gate first."""

    def gated_gelu(self, gate_up: Tensor) -> Tensor:
        """The same with GELU, in its approximation by tanh."""
        raise UnsupportedError("it has no kernel for GELU")

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        """cap * tanh(logits / cap) of [rows, vocabulary]. It may overwrite `logits`."""
        return logits.div_(cap).tanh_().mul_(cap)


class Rope(Backend, Protocol):
    def rope(self, query: Tensor, key: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
        """Rotates [tokens, heads, head_size] in place, pairing element i with element i + head_size / 2.

        `cos_sin` is [positions, head_size] in float32: the cosines, then the sines. To rotate only the start of each
        head, pass views of that part and a table of its width.
        """


@runtime_checkable
class Attention(Backend, Protocol):
    """It also writes the cache, whose layout is its own."""

    capturable: bool = True  # whether it is of use under a graph

    def allocate_cache(self, shape: CacheShape, num_pages: int, block_size: int, device: torch.device) -> KVCache:
        """Raises `UnsupportedError` for a cache that `attend` could not read.

        Keys and values are each contiguous, page after page. The engine lays out its own memory like them.
        """

    def write_cache(self, key: Tensor, value: Tensor, cache: KVCache, slots: Tensor) -> None:
        """Stores [tokens, kv_heads, head_size].

        FP8 takes the nearest value, the even one in a tie, and at most 448. A NaN may be read back as a number.
        """

    def rope_and_write_cache(
        self, query: Tensor, key: Tensor, value: Tensor, cos_sin: Tensor, cache: KVCache, batch: Batch
    ) -> None:
        """`Rope.rope` and then `write_cache`, fused if it can be. What `key` holds afterwards is not defined."""

    def attend(
        self, query: Tensor, cache: KVCache, batch: Batch, scale: float, window: int | None,
        sinks: Tensor | None = None, soft_cap: float | None = None,
    ) -> Tensor:  # fmt: skip
        """Causal attention over the cache, as a contiguous [tokens, heads, head_size].

        With a `window`, a token sees itself and the window - 1 tokens before it. In a batch that is not causal, it
        also sees the new tokens after it, and with `visible_ends` those before its end. No window hides a later token.

        A `soft_cap` turns each scaled score s into cap * tanh(s / cap). `sinks` is [heads], contiguous, in any floating
        dtype: one more score for each head, neither scaled nor capped, that joins only the softmax's denominator.
        """


def require_plain_attention(batch: Batch, sinks: Tensor | None, soft_cap: float | None) -> None:
    extras = {"sinks": sinks, "soft cap": soft_cap, "images that attend both ways": batch.visible_ends}
    if lacking := [name for name, value in extras.items() if value is not None]:
        raise UnsupportedError(f"its attention has no {' and no '.join(lacking)}")


class RopeThenWrite(Rope, Attention, Protocol):
    """For a backend that has both operations, and no kernel that fuses them."""

    def rope_and_write_cache(
        self, query: Tensor, key: Tensor, value: Tensor, cos_sin: Tensor, cache: KVCache, batch: Batch
    ) -> None:
        self.rope(query, key, batch.positions, cos_sin)
        self.write_cache(key, value, cache, batch.slots)


class Linear(Backend, Protocol):
    def pack_weight(self, weight: Tensor, bias: Tensor | None) -> Any:
        """Whatever `linear` wants in place of a weight of [outputs, inputs] and its bias. It also takes the pair."""
        return weight, bias

    def linear(self, x: Tensor, packed: Any) -> Tensor:
        return torch.nn.functional.linear(x, *packed)


class QuantizedLinear(Backend, Protocol):
    def pack_quantized(self, weight: QuantizedWeight, bias: Tensor | None) -> Any:
        """Whatever `quantized_linear` wants. It takes no more memory than `weight`, which it may overwrite."""
        return weight, bias

    def quantized_linear(self, x: Tensor, packed: Any) -> Tensor:
        """A contiguous [tokens, outputs] in the dtype of `x`, which is not quantized."""


class Mixture(Backend, Protocol):
    def pack_experts(self, mixture: Experts) -> Any:
        """Whatever `mix_experts` wants. It takes no more memory than `mixture`, which it may overwrite."""
        return mixture

    def mix_experts(self, x: Tensor, router_logits: Tensor, packed: Any, /) -> Tensor:
        """A contiguous [tokens, hidden]. A token whose logits are not finite may get any result, and harms no other."""


class DeltaNet(Backend, Protocol):
    def delta_net(self, projected: Tensor, weights: DeltaWeights, states: States, batch: Batch) -> Tensor:
        """Convolution, delta rule and gated norm, as a contiguous [tokens, value_heads * value_size].

        A row of `projected` holds the convolution's channels, the norm's gates, and then b and a of each value head.
        Each sequence's slot moves on past its new tokens. One with no earlier context starts from zeros, whatever its
        slot holds, NaN included. In a tentative batch the slots are only read, and the tokens go to the log.
        """

    def accept_tokens(self, weights: DeltaWeights, states: States, accepted: Accepted) -> None:
        """Moves each slot on past the first tokens of the tentative batch that this backend logged last.

        What the log holds for the other tokens, NaN included, has no effect.
        """

    def recurrent_states(self, states: States) -> Tensor:
        """A view of [slots, value_heads, key_size, value_size], however this backend lays out a slot."""
        return states.recurrent


class Lora(Backend, Protocol):
    joins_lora: bool = False  # whether it has `lora_expand_joined`

    def lora_shrink(self, x: Tensor, weights: LoraWeights, routing: Routing) -> Tensor:
        """A @ x for each token, in parts that add up to it: a contiguous [parts, tokens, slices * rank].

        The backend chooses the number of parts, and float32 or the dtype of `x`. Rows of the base slot are not defined.
        """

    def lora_expand(self, low: Tensor, weights: LoraWeights, routing: Routing, output: Tensor) -> None:
        """Adds B @ low to a contiguous [tokens, outputs of all slices]. Rows of the base slot stay as they are.

        `low` is from this backend's `lora_shrink`, or is one part in the dtype of `output`, zero for the base slot.
        """

    def lora_expand_joined(self, products: Tensor, weights: LoraWeights, routing: Routing) -> None:
        """For a backend that `joins_lora`: the matmul has done the shrink, since A lay below its weight.

        A row of `products` holds the outputs, to which B @ low is added, then each slot's low but the base slot's.
        """
        raise UnsupportedError("it needs a shrink of its own")


class Sampler(Backend, Protocol):
    def sample(self, logits: Tensor, inputs: SamplingInputs | None) -> Tensor:
        """An int64 token id for each row of [rows, vocabulary]; greedy for all where `inputs` is None.

        A row that holds NaN or +inf, or nothing but -inf, gives -1. `logits` is left as it was.
        """

    def find_candidates(self, logits: Tensor, inputs: SamplingInputs | None, place: Place, size: int) -> Tensor:
        """A shard's part of the table in `ops/candidates.py`. `size` is a power of two, from 2 to MAX_CANDIDATES."""

    def pick_candidate(self, table: Tensor, inputs: SamplingInputs | None) -> Tensor:
        """From the sum of all shards' tables. It equals `sample` for rows with no filter, or a top_k under `size`."""


class Encoder(Backend, Protocol):
    """All that the layers of a BERT-style encoder compute. No graph records it."""

    def pack_projection(self, weight: Tensor, bias: Tensor | None) -> Any:
        """Whatever `project` wants in place of a weight of [outputs, inputs] and its bias."""
        return weight, bias

    def project(self, x: Tensor, packed: Any, activation: Gelu | None = None) -> Tensor:
        """A new, contiguous [tokens, outputs]: the linear layer, and then the activation."""

    def add_layer_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        """LayerNorm of the sum, as [tokens, hidden]. It may overwrite `x`, and leaves `residual` as it was."""

    def attend_both_ways(self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float) -> Tensor:
        """Each token sees all of its own input. All are [tokens, heads, head_size], and the result is contiguous.

        What one input holds, NaN included, has no effect on another.
        """


class EveryOperation(
    Norm, Activation, Rope, Attention, Linear, Sampler, Lora, QuantizedLinear, Mixture, DeltaNet, Encoder, Protocol
):
    """For a backend that has them all."""


@dataclass(frozen=True)
class Kernels:
    """The backend for each operation."""

    norm: Norm
    activation: Activation
    rope: Rope
    attention: Attention
    linear: Linear
    sample: Sampler
    lora: Lora
    quantized: QuantizedLinear
    experts: Mixture
    delta: DeltaNet
    encoder: Encoder

    @classmethod
    def of(cls, backends: Mapping[str, Backend]) -> "Kernels":
        return cls(**cast(Mapping[str, Any], backends))

    @classmethod
    def all_from(cls, *backends: Backend) -> "Kernels":
        """Each operation from the first backend that has it."""
        return cls.of({operation: backend for backend in reversed(backends) for operation in backend.operations})

    def names(self, operations: Iterable[str] = OPERATIONS) -> dict[str, str]:
        return {operation: getattr(self, operation).name for operation in operations}

    @cached_property
    def fuses_rope(self) -> bool:
        """A backend with no RoPE kernel of its own has the reference's, and may still fuse it."""
        rope: Backend = self.rope
        return rope is self.attention or (rope.name == "reference" and "rope" not in self.attention.operations)

    def rope_and_write_cache(
        self, query: Tensor, key: Tensor, value: Tensor, cos_sin: Tensor, cache: KVCache, batch: Batch
    ) -> None:
        if self.fuses_rope:
            self.attention.rope_and_write_cache(query, key, value, cos_sin, cache, batch)
        else:
            self.rope.rope(query, key, batch.positions, cos_sin)
            self.attention.write_cache(key, value, cache, batch.slots)
