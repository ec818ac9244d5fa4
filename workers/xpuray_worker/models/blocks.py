"""The blocks that layers are made of. Each gives its tensors and their sharding, its cache and its work.

`sizes` are what must give each rank at least one unit, and `shares` are a rank's parts as `xpuray plan` shows them.
`operations` are the block's own kernels. `scratch` bounds the elements that a rank needs for one token of a step.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from xpuray_worker.models.rope import Rope
from xpuray_worker.models.sharding import Shard, scaled
from xpuray_worker.models.tensors import Matmul, Plain, Slice, Stack, Tensors, row_slices, vector

ROUTER_ROW_UNIT = 16  # a router is whole on every rank, and padded to a multiple of this


class Pages(NamedTuple):
    """Keys and values for each token: of the full context, or of a window."""

    num_kv_heads: int
    head_size: int
    window: int | None


class State(NamedTuple):
    """A recurrent state and the last inputs of a convolution, for each sequence."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_width: int

    def num_bytes(self, item_bytes: int) -> int:
        values = self.value_heads * self.value_size
        channels = 2 * self.key_heads * self.key_size + values
        return 4 * values * self.key_size + item_bytes * channels * (self.conv_width - 1)

    def logged_bytes(self, item_bytes: int) -> int:
        """Of one token that may be taken back: its input to the convolution, and its change to the state."""
        keys, values = self.key_heads * self.key_size, self.value_heads * self.value_size
        return item_bytes * (2 * keys + values) + 4 * (keys + values + self.value_heads)


@dataclass(frozen=True, kw_only=True)
class Attention:
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    rope: Rope
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    is_gated: bool = False  # the query's projection gives each head, then a sigmoid gate for that head's output
    v_norm: bool = False  # it has no weight, and goes with `qk_norm`
    scale: float | None = None  # of the scores, if it is not head_size**-0.5
    soft_cap: float | None = None
    has_sinks: bool = False
    sees_whole_images: bool = False  # the tokens of an image attend both ways
    # A name that is repeated is a fused module. Without a third, the keys' projection also gives the values.
    modules: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    name: str = "self_attn"
    input_size: int | None = None  # where it reads more than the hidden state
    operations = ("rope", "attention")

    def heads(self, shard: Shard) -> tuple[range, range]:
        return shard.attention_heads(self.num_heads, self.num_kv_heads)

    def tensors(self, name: str, shard: Shard) -> Tensors:
        (heads, kv_heads), size = self.heads(shard), self.head_size
        query, *others = (f"{name}.{module}.weight" for module in self.modules)
        rows, kv = size * (1 + self.is_gated), (self.num_kv_heads * size, scaled(kv_heads, size))
        inputs = self.input_size or self.hidden_size
        qkv = row_slices(
            (inputs,), (query, self.num_heads * rows, scaled(heads, rows)), *((each, *kv) for each in others)
        )
        output = Slice(f"{name}.o_proj.weight", (self.hidden_size, self.num_heads * size), columns=scaled(heads, size))
        plain = {norm: vector(f"{name}.{norm}", size) for norm in ("q_norm", "k_norm") if self.qk_norm}
        if self.v_norm:
            plain["v_norm"] = Plain([], size)
        if self.has_sinks:
            plain["sinks"] = Plain([Slice(f"{name}.sinks", (self.num_heads,), heads)], is_float32=True)
        return Tensors([Matmul(qkv, self.qkv_bias), Matmul([output], self.output_bias and shard.adds_bias)], plain)

    def cache(self, shard: Shard) -> Pages:
        return Pages(len(self.heads(shard)[1]), self.head_size, self.window)

    def sizes(self) -> dict[str, int]:
        return {"query heads": self.num_heads}

    def shares(self, shard: Shard) -> dict[str, range]:
        return dict(zip(("query heads", "KV heads"), self.heads(shard), strict=True))

    def scratch(self, shard: Shard) -> int:
        return (6 + self.v_norm) * len(self.heads(shard)[0]) * self.head_size


@dataclass(frozen=True)
class DeltaNet:
    """The gated delta rule in place of attention."""

    hidden_size: int
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_width: int
    is_fused: bool = False  # into two modules, whose rows are grouped by key head
    name: str = "linear_attn"
    operations = ("delta",)

    def heads(self, shard: Shard) -> tuple[range, range]:
        return shard.heads(self.value_heads, self.key_heads)

    def tensors(self, name: str, shard: Shard) -> Tensors:
        heads, key_heads = self.heads(shard)
        keys = self.key_heads * self.key_size, scaled(key_heads, self.key_size)
        values = self.value_heads * self.value_size, scaled(heads, self.value_size)
        qkv, gates = (keys, keys, values), (self.value_heads, heads)
        modules = *(("qkv", each) for each in qkv), ("z", values), ("b", gates), ("a", gates)
        inputs = row_slices((self.hidden_size,), *((f"{name}.in_proj_{end}.weight", *each) for end, each in modules))
        output = Slice(f"{name}.out_proj.weight", (self.hidden_size, values[0]), columns=values[1])
        plain = {
            "conv": Plain(row_slices((1, self.conv_width), *((f"{name}.conv1d.weight", *each) for each in qkv))),
            "log_rates": Plain(row_slices((), (f"{name}.A_log", *gates)), is_float32=True),
            "biases": Plain(row_slices((), (f"{name}.dt_bias", *gates)), is_float32=True),
            "norm": vector(f"{name}.norm", self.value_size),
        }
        return Tensors([Matmul(self._fused(name, shard) if self.is_fused else inputs), Matmul([output])], plain)

    def _fused(self, name: str, shard: Shard) -> list[Slice]:
        """The rows in the order that separate modules have them."""
        (heads, key_heads), served = self.heads(shard), self.value_heads // self.key_heads
        own = range(heads.start % served, (heads.stop - 1) % served + 1)  # of each key head's value heads
        key, value = (self.key_size, range(self.key_size)), (served * self.value_size, scaled(own, self.value_size))
        slices = []
        for module, parts in (("qkvz", (key, key, value, value)), ("ba", ((served, own),) * 2)):
            tensor = f"{name}.in_proj_{module}.weight"
            every = row_slices((self.hidden_size,), *[(tensor, *part) for part in parts] * self.key_heads)
            slices += [every[head * len(parts) + index] for index in range(len(parts)) for head in key_heads]
        return slices

    def cache(self, shard: Shard) -> State:
        heads, key_heads = self.heads(shard)
        return State(len(key_heads), len(heads), self.key_size, self.value_size, self.conv_width)

    def sizes(self) -> dict[str, int]:
        return {"delta-net value heads": self.value_heads}

    def shares(self, shard: Shard) -> dict[str, range]:
        return {"delta-net heads": self.heads(shard)[0]}

    def scratch(self, shard: Shard) -> int:
        return 16 * len(self.heads(shard)[0]) * max(self.key_size, self.value_size)


@dataclass(frozen=True)
class MLP:
    hidden_size: int
    width: int
    has_bias: bool = False
    activation: Literal["silu", "gelu_tanh"] = "silu"
    modules: tuple[str, str] = ("gate_proj", "up_proj")  # a name that is repeated is a fused module
    is_expert: bool = False  # and so narrow, and split in finer units
    name: str = "mlp"
    operations = ("activation",)

    def columns(self, shard: Shard) -> range:
        return shard.expert_columns(self.width) if self.is_expert else shard.aligned(self.width)

    def tensors(self, name: str, shard: Shard) -> Tensors:
        span = self.columns(shard)
        gate_up = row_slices(
            (self.hidden_size,), *((f"{name}.{each}.weight", self.width, span) for each in self.modules)
        )
        down = Slice(f"{name}.down_proj.weight", (self.hidden_size, self.width), columns=span)
        return Tensors([Matmul(gate_up, self.has_bias), Matmul([down], self.has_bias and shard.adds_bias)])

    def sizes(self) -> dict[str, int]:
        return {"MLP columns": self.width}

    def shares(self, shard: Shard) -> dict[str, range]:
        return {"MLP columns": self.columns(shard)}

    def scratch(self, shard: Shard) -> int:
        return 4 * len(self.columns(shard))


@dataclass(frozen=True)
class Mixture:
    """Experts in place of the MLP. A router picks `per_token` of them by the softmax over all."""

    hidden_size: int
    count: int
    per_token: int
    width: int
    normalizes: bool  # whether the weights of the chosen are scaled to add up to 1
    shared: MLP | None  # the expert that every token takes, through a sigmoid gate
    name: str = "mlp"
    activation: Literal["silu", "gelu_tanh", "clamped_swiglu"] = "silu"
    limit: float = 7.0  # of clamped_swiglu
    operations = ("experts",)

    def columns(self, shard: Shard) -> range:
        return shard.expert_columns(self.width)

    def tensors(self, name: str, shard: Shard) -> Tensors:
        hidden, rows = self.hidden_size, self.count + bool(self.shared)
        gates, padding = [Slice(f"{name}.gate.weight", (self.count, hidden))], -rows % ROUTER_ROW_UNIT
        if self.shared:  # its gate is one more row of the router
            gates.append(Slice(f"{name}.shared_expert_gate.weight", (1, hidden)))
        return Tensors(
            self.shared.tensors(f"{name}.shared_expert", shard).matmuls if self.shared else (),
            {"router": Plain(gates, padding), "router_bias": Plain([], rows + padding)},
            [Stack(f"{name}.experts", self.count, hidden, self.width, self.columns(shard), self.per_token)],
        )

    def sizes(self) -> dict[str, int]:
        shared = {"columns in its shared expert": self.shared.width} if self.shared else {}
        return {"columns in each expert": self.width, **shared}

    def shares(self, shard: Shard) -> dict[str, range]:
        return {"expert columns": self.columns(shard)}

    def scratch(self, shard: Shard) -> int:
        columns = self.per_token * len(self.columns(shard)) + (len(self.shared.columns(shard)) if self.shared else 0)
        return 2 * self.per_token * self.hidden_size + 4 * columns


@dataclass(frozen=True)
class BiasedMixture(Mixture):
    """gpt-oss's, with biases on the router and the experts."""

    def tensors(self, name: str, shard: Shard) -> Tensors:
        hidden, padding = self.hidden_size, -self.count % ROUTER_ROW_UNIT
        plain = {
            "router": Plain([Slice(f"{name}.router.weight", (self.count, hidden))], padding),
            "router_bias": Plain([Slice(f"{name}.router.bias", (self.count,))], padding),
        }
        (stack,) = super().tensors(name, shard).stacks
        return Tensors((), plain, [stack._replace(has_gate_up_bias=True, has_down_bias=shard.adds_bias)])


@dataclass(frozen=True)
class MixtureBesideMLP(Mixture):
    """Gemma 4's. `shared` has no gate. It and the experts each have a norm before them, and one after."""

    shared: MLP
    operations = ("experts", "activation")  # type: ignore[assignment]

    def tensors(self, name: str, shard: Shard) -> Tensors:
        layer, hidden, padding = name.rpartition(".")[0], self.hidden_size, -self.count % ROUTER_ROW_UNIT
        plain = {
            "router": Plain([Slice(f"{layer}.router.proj.weight", (self.count, hidden))], padding),
            "router_bias": Plain([], self.count + padding),
            "before_router": Plain([Slice(f"{layer}.router.scale", (hidden,))]),
            "expert_scales": Plain([Slice(f"{layer}.router.per_expert_scale", (self.count,))], is_float32=True),
            "before_mlp": vector(f"{layer}.pre_feedforward_layernorm", hidden),
            "before_experts": vector(f"{layer}.pre_feedforward_layernorm_2", hidden),
            "after_mlp": vector(f"{layer}.post_feedforward_layernorm_1", hidden),
            "after_experts": vector(f"{layer}.post_feedforward_layernorm_2", hidden),
        }
        stack = Stack(f"{layer}.experts", self.count, hidden, self.width, self.columns(shard), self.per_token)
        return Tensors(self.shared.tensors(name, shard).matmuls, plain, [stack])

    def scratch(self, shard: Shard) -> int:
        return super().scratch(shard) + 8 * self.hidden_size


Block = Attention | DeltaNet | MLP | Mixture


class Layer(NamedTuple):
    """Each block reads the residual through its norm, and adds to it."""

    mixer: Attention | DeltaNet
    feed_forward: MLP | Mixture
    norms: tuple[str, str] = ("input_layernorm", "post_attention_layernorm")  # one with an empty name has no weight
    output_norms: tuple[str, ...] = ()  # none, or one for each block, through which it adds
    has_scalar: bool = False  # by which the residual is multiplied at the end, in a layer with `output_norms`

    def tensors(self, name: str, shard: Shard) -> list[Tensors]:
        """The mixer's, the feed-forward block's, and the norms."""
        size, names = self.mixer.hidden_size, (*self.norms, *self.output_norms)
        norms = {norm: vector(f"{name}.{norm}", size) if norm else Plain([], size) for norm in names}
        if self.has_scalar:
            norms["scalar"] = Plain([Slice(f"{name}.layer_scalar", (1,))])
        blocks = self.mixer, self.feed_forward
        return [*(block.tensors(f"{name}.{block.name}", shard) for block in blocks), Tensors((), norms)]
