"""What is run: the start-up trial's cases, at the smallest shapes that cross the edges of tiles, pages and splits."""

from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from xpuray_kernels.autotune.trial.records import AttentionShapes, ExpertShapes, Shapes
from xpuray_kernels.ops.delta import DeltaShape
from xpuray_kernels.ops.quantized import Format

# Qwen3.5-27B's heads. The widths are small, and no multiples of the large tiles.
_QWEN = Shapes(
    dtype="bfloat16",
    hidden_size=384,
    num_heads=12,
    num_kv_heads=2,
    head_size=256,
    mlp_width=640,
    vocab_size=5000,
    block_size=64,
    delta=DeltaShape(key_heads=1, value_heads=3, key_size=128, value_size=128, conv_width=4),
)
_INT4, _FP8 = Format("int4", 128), Format("fp8", 128)
_HALF_SCALES = {"weight_format": Format("int4", 128, scale_dtype="float16")}
# A quantized layer of two matrices, with enough inputs to be split into parts.
_LAYER = {"hidden_size": 1152, "num_heads": 3, "num_kv_heads": 1, "head_size": 128, "mlp_width": 0}
_EXPERTS = {"experts": ExpertShapes(count=6, per_token=2, width=128)}
_CLAMPED_EXPERTS = ExpertShapes(6, 2, 96, "clamped_swiglu", has_biases=True, weight_format=Format("mxfp4", 32))
_GELU_EXPERTS = ExpertShapes(6, 2, 96, "gelu_tanh", has_scales=True, weight_format=Format("nvfp4", 16))


@dataclass(frozen=True)
class Check:
    operation: str
    label: str = ""
    changes: dict = field(default_factory=dict)  # to the shapes above
    tiles: dict = field(default_factory=dict)  # changes to Battlemage's
    prompt: int = 70  # tokens
    context: int = 200
    plant: Callable | None = None  # alters the arguments of launches
    spoils: tuple[str, ...] = ()  # the cases that must then be wrong, and no others

    @property
    def shapes(self):
        return replace(_QWEN, **self.changes)

    @property
    def name(self):
        return " ".join(filter(None, (self.operation, self.shapes.dtype, self.label)))


def _halve_tile(kernel, arguments):
    """The prompt's kernel gets a smaller tile than the one that its programs were counted for."""
    return arguments | {"ROWS": arguments["ROWS"] // 2} if kernel == "prefill" else arguments


def _only(attention):
    return {"attentions": (attention,), "block_windows": ()}


_HALF = {"dtype": "float16"}
_WINDOW = {"attentions": (AttentionShapes(12, 2, 256, 100),)}
_LLAMA = {"head_size": 128, "num_heads": 8, "delta": None}
_BERT = {"hidden_size": 96, "num_heads": 2, "num_kv_heads": 2, "head_size": 64, "mlp_width": 160}

# With 2,100 tokens, a split of a lone decode has more than one tile of keys.
CHECKS = [
    Check("delta"),
    Check("attention", "head 256", context=2100),
    Check("attention", "head 256, FP8 cache", {"has_fp8_cache": True}),
    Check("quantized", "int4", _LAYER | {"weight_format": _INT4}, prompt=130),
    Check("quantized", "NVFP4", _LAYER | {"weight_format": Format("nvfp4", 16)}, prompt=130),
    Check("quantized", "MXFP4", _HALF | _LAYER | {"weight_format": Format("mxfp4", 32)}, prompt=130),
    Check("quantized", "FP8", _LAYER | {"weight_format": _FP8}, prompt=130),
    Check("experts", "int4", _EXPERTS | {"weight_format": _INT4}),
    Check("attention", "head 256, planted wrong tile", plant=_halve_tile, spoils=("prompt",)),
    Check("lora", changes={"lora_rank": 16, "num_heads": 2, "num_kv_heads": 1, "head_size": 192, "mlp_width": 384}),
    Check(
        "attention",
        "head 256, no splits, window",
        _WINDOW,
        tiles={"decode_programs": 1},
    ),
    Check("attention", "head 512", _only(AttentionShapes(8, 1, 512)), prompt=20),
    Check("attention", "head 64, sinks", _only(AttentionShapes(8, 1, 64, 128, has_sinks=True))),
    Check("attention", "head 128, cap, images", _only(AttentionShapes(2, 1, 128, soft_cap=50, has_visible_ends=True))),
    Check("sample", changes={"is_sharded": True}),
    Check("norm", changes={"has_sandwich_norms": True}),
    Check("linear"),
    Check("rope"),
    Check("activation"),
    Check("activation", "GELU, soft cap", {"activation": "gelu_tanh", "logit_cap": 30.0}),
    Check("encoder", "head 64", _BERT | {"encoder": "gelu"}, context=130),
    Check("encoder", "head 32", _HALF | _BERT | {"head_size": 32, "encoder": "gelu_tanh"}, context=130),
    Check("delta", changes=_HALF),
    Check("attention", "head 256", _HALF, context=2100),
    Check("attention", "head 256, FP8 cache", _HALF | {"has_fp8_cache": True}),
    Check("attention", "head 128", _LLAMA, context=1100),
    Check("attention", "head 128, FP8 cache", _HALF | _LLAMA | {"has_fp8_cache": True}),
    Check("attention", "head 64, pages of 16", _HALF | _LLAMA | {"head_size": 64, "block_size": 16}),
    Check("quantized", "int4, zeros", _HALF | _LAYER | {"weight_format": Format("int4", 32, True)}, prompt=130),
    Check("quantized", "int8", _HALF | _LAYER | {"weight_format": Format("int8", None)}, prompt=130),
    Check("quantized", "FP8 by rows", _HALF | _LAYER | {"weight_format": Format("fp8", None)}, prompt=130),
    Check("quantized", "int4, float16 scales", _LAYER | _HALF_SCALES, prompt=130),
    Check("experts", "int4, float16 scales", _EXPERTS | _HALF_SCALES),
    Check("experts", "MXFP4, clamped, biases", {"hidden_size": 352, "experts": _CLAMPED_EXPERTS}, prompt=130),
    Check("experts", "NVFP4, GELU, scales", _HALF | {"experts": _GELU_EXPERTS}),
    Check("experts", "FP8", _EXPERTS | {"weight_format": _FP8}, prompt=130),
    Check("experts", changes=_EXPERTS, prompt=130),
    Check("experts", "int4, zeros", _HALF | _EXPERTS | {"weight_format": Format("int4", 128, True)}, prompt=130),
]
