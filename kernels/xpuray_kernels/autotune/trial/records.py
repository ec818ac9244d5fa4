"""What a trial is asked, and what it finds."""

from msgspec import Struct

from xpuray_kernels.ops.delta import DeltaShape
from xpuray_kernels.ops.encoder import Gelu
from xpuray_kernels.ops.experts import ActivationName
from xpuray_kernels.ops.interface import OPERATIONS
from xpuray_kernels.ops.quantized import Format


class ExpertShapes(Struct, frozen=True):
    count: int
    per_token: int
    width: int
    activation: ActivationName = "silu"
    has_biases: bool = False
    has_scales: bool = False
    weight_format: Format | None = None  # where it is not that of the dense layers


class AttentionShapes(Struct, frozen=True):
    num_heads: int
    num_kv_heads: int
    head_size: int
    window: int | None = None
    has_sinks: bool = False
    soft_cap: float | None = None
    has_visible_ends: bool = False  # images attend both ways


class Shapes(Struct, frozen=True, kw_only=True):
    """One rank's part of a model, and how it is run."""

    dtype: str
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    mlp_width: int
    vocab_size: int
    block_size: int
    attentions: tuple[AttentionShapes, ...] = ()  # each distinct kind; by default, plain with the heads above
    block_windows: tuple[int | None, ...] = (None,)  # of a drafter that drafts a block at once
    has_sandwich_norms: bool = False  # a block's output has a norm too, and so may the values
    activation: ActivationName = "silu"  # of the dense MLPs
    logit_cap: float | None = None
    graphs: bool = False
    lora_rank: int = 0  # 0 without adapters
    weight_format: Format | None = None  # of dense layers, and of experts that name none
    other_formats: tuple[Format, ...] = ()  # of the fewer dense layers of a mixed checkpoint
    experts: ExpertShapes | None = None
    delta: DeltaShape | None = None
    has_fp8_cache: bool = False
    is_sharded: bool = False  # other ranks have the rest of the vocabulary
    encoder: Gelu | None = None  # the activation of an encoder, which needs no other operation

    @property
    def attention_kinds(self) -> tuple[AttentionShapes, ...]:
        return self.attentions or (AttentionShapes(self.num_heads, self.num_kv_heads, self.head_size),)

    @property
    def operations(self) -> tuple[str, ...]:
        """Those that the model needs."""
        if self.encoder:
            return ("encoder",)
        needs = {"lora": self.lora_rank, "quantized": self.weight_format, "experts": self.experts, "delta": self.delta}
        return OPERATIONS + tuple(operation for operation, need in needs.items() if need)


class Request(Struct, frozen=True):
    backend: str
    device: str
    shapes: Shapes
    skipped: tuple[str, ...] = ()


class Outcome(Struct, frozen=True, tag=True):
    """Of one operation. It has passed unless it has a `problem`."""

    operation: str  # empty where the backend failed to load
    error: float | None = None  # the largest, over rows, of the distance from the reference relative to its length
    times_us: dict[str, float] = {}  # by case
    problem: str | None = None
    is_transient: bool = False  # such as a full card: not worth remembering
    is_refusal: bool = False  # the backend says that it has no kernel for these shapes
    graph_problem: str | None = None  # what happened under a graph, where it passed only without one
    eager_times_us: dict[str, float] = {}  # with the host's cost of launching, where `times_us` are a graph's


class Loaded(Struct, frozen=True, tag=True):
    operations: tuple[str, ...]
    capturable: bool


class Findings(Struct, frozen=True):
    outcomes: dict[str, Outcome]
    capturable: bool = True
    problem: str | None = None  # why the backend does not even load
