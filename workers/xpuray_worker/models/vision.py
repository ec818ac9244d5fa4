"""A vision tower in plain data: it turns the patches of one image into embeddings for the language model."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import isqrt, prod
from typing import Any, Literal

import msgspec

from xpuray_worker.config import ConfigError
from xpuray_worker.models.fields import Count, Positive, checked

QUERIES_AT_ONCE = 512  # bounds attention's scores, where torch has no fused kernel for it
QWEN_IMAGE_TOKENS = 2048  # a screenshot of 1920 x 1080. The checkpoints allow 16,384, which would take 10 GB.
QWEN_PREFIX, GEMMA_PREFIX, GEMMA_PROJECTION = "visual", "vision_tower", "embed_vision.embedding_projection"
UNIFIED_PREFIX = "vision_embedder"

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True, kw_only=True)
class Tower:
    kind: Literal["qwen3_5", "gemma4", "gemma4_unified"]
    image_token_id: int
    num_layers: int
    hidden_size: int
    num_heads: int
    head_size: int
    mlp_width: int
    patch_elements: int
    merge: int  # a token stands for merge x merge patches
    token_pixels: int
    usual_tokens: int  # of the largest image, unless the operator says otherwise
    num_positions: int  # that it has learnt, on each side
    output_size: int
    norm_eps: float
    rope_theta: float
    standardizes: bool = False
    attends_both_ways: bool = False  # an image's tokens do so in the language model
    mrope_sections: tuple[int, ...] = ()  # there, pairs that turn with time, row and column, interleaved

    def tensors(self) -> Shapes:
        """By their names in a checkpoint, without a leading `model.`."""
        if self.kind == "gemma4_unified":
            return self._unified_tensors()
        return self._qwen_tensors() if self.kind == "qwen3_5" else self._gemma_tensors()

    def weight_bytes(self, item_bytes: int) -> int:
        return item_bytes * sum(map(prod, self.tensors().values()))

    def working_bytes(self, num_tokens: int, item_bytes: int) -> int:
        """An upper bound, for one image."""
        patches = num_tokens * self.merge**2
        each = item_bytes * (3 * self.mlp_width + 8 * self.hidden_size) + 4 * 6 * self.hidden_size
        scores = 2 * 4 * self.num_heads * min(patches, QUERIES_AT_ONCE)
        widened = 4 * self.hidden_size * self.patch_elements if self.kind == "gemma4_unified" else 0  # a weight
        return patches * (each + scores + 12 * self.patch_elements) + widened

    def flops(self, num_tokens: int) -> int:
        if self.kind == "gemma4_unified":
            return 2 * num_tokens * self.hidden_size * (self.patch_elements + self.output_size)
        patches, inner = num_tokens * self.merge**2, self.num_heads * self.head_size
        weights = self.hidden_size * (4 * inner + (2 if self.kind == "qwen3_5" else 3) * self.mlp_width)
        return self.num_layers * patches * (2 * weights + 4 * patches * inner)

    def _qwen_tensors(self) -> Shapes:
        hidden, merged = self.hidden_size, self.hidden_size * self.merge**2
        block = {
            "norm1": (hidden,),
            "attn.qkv": (3 * hidden, hidden),
            "attn.proj": (hidden, hidden),
            "norm2": (hidden,),
        }
        block |= {"mlp.linear_fc1": (self.mlp_width, hidden), "mlp.linear_fc2": (hidden, self.mlp_width)}
        modules: Shapes = {
            f"blocks.{at}.{name}": shape for at in range(self.num_layers) for name, shape in block.items()
        }
        modules |= {"patch_embed.proj": (hidden, self.patch_elements), "merger.norm": (hidden,)}
        modules |= {"merger.linear_fc1": (merged, merged), "merger.linear_fc2": (self.output_size, merged)}
        shapes = {f"{name}.weight": shape for name, shape in modules.items()}
        shapes |= {f"{name}.bias": shape[:1] for name, shape in modules.items()}
        shapes["pos_embed.weight"] = self.num_positions**2, hidden
        return {f"{QWEN_PREFIX}.{name}": shape for name, shape in shapes.items()}

    def _gemma_tensors(self) -> Shapes:
        hidden, inner, width = self.hidden_size, self.num_heads * self.head_size, self.mlp_width
        norms = ("input", "post_attention", "pre_feedforward", "post_feedforward")
        layer: Shapes = {f"{name}_layernorm": (hidden,) for name in norms}
        layer |= {f"self_attn.{name}_norm": (self.head_size,) for name in "qk"}
        layer |= {f"self_attn.{name}_proj.linear": (inner, hidden) for name in "qkv"}
        layer |= {f"mlp.{name}_proj.linear": (width, hidden) for name in ("gate", "up")}
        layer |= {"self_attn.o_proj.linear": (hidden, inner), "mlp.down_proj.linear": (hidden, width)}
        shapes = {
            f"encoder.layers.{at}.{name}.weight": shape
            for at in range(self.num_layers)
            for name, shape in layer.items()
        }
        shapes["patch_embedder.input_proj.weight"] = hidden, self.patch_elements
        shapes["patch_embedder.position_embedding_table"] = 2, self.num_positions, hidden
        shapes |= {name: (hidden,) for name in ("std_bias", "std_scale") if self.standardizes}
        own = {f"{GEMMA_PREFIX}.{name}": shape for name, shape in shapes.items()}
        return own | {f"{GEMMA_PROJECTION}.weight": (self.output_size, hidden)}

    def _unified_tensors(self) -> Shapes:
        hidden = self.hidden_size
        modules: Shapes = {"patch_ln1": (self.patch_elements,), "patch_dense": (hidden, self.patch_elements)}
        modules |= {"patch_ln2": (hidden,), "pos_norm": (hidden,)}
        shapes = {f"{name}.weight": shape for name, shape in modules.items()}
        shapes |= {f"{name}.bias": shape[:1] for name, shape in modules.items()}
        shapes["pos_embedding"] = self.num_positions, 2, hidden
        own = {f"{UNIFIED_PREFIX}.{name}": shape for name, shape in shapes.items()}
        return own | {f"{GEMMA_PROJECTION}.weight": (self.output_size, hidden)}


class _QwenVision(msgspec.Struct, kw_only=True):
    depth: Count = 27
    hidden_size: Count = 1152
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    intermediate_size: Count = 4304
    num_heads: Count = 16
    in_channels: Literal[3] = 3
    patch_size: Count = 16
    spatial_merge_size: Count = 2
    temporal_patch_size: Count = 2
    out_hidden_size: Count = 3584
    num_position_embeddings: Count = 2304


class _GemmaVision(msgspec.Struct, kw_only=True):
    num_hidden_layers: Count = 16
    hidden_size: Count = 768
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    intermediate_size: Count = 3072
    num_attention_heads: Count = 12
    num_key_value_heads: Count = 12
    head_dim: Count = 64
    rms_norm_eps: Positive = 1e-6
    pooling_kernel_size: Count = 3
    patch_size: Count = 16
    position_embedding_size: Count = 10240
    use_clipped_linears: bool = False
    standardize: bool = False


class _UnifiedVision(msgspec.Struct, kw_only=True):
    mm_embed_dim: Count = 3840
    mm_posemb_size: Count = 1120
    num_soft_tokens: Count = 280
    patch_size: Count = 16
    pooling_kernel_size: Count = 3
    rms_norm_eps: Positive = 1e-6


def read_tower(config: Mapping[str, Any]) -> Tower | None:
    """None for a model that has none, or whose family's we do not run. A tower that would come out wrong is refused."""
    vision, text, model_type = config.get("vision_config"), config.get("text_config"), config.get("model_type")
    if not (isinstance(vision, dict) and isinstance(text, dict)):
        return None
    if model_type in ("qwen3_5", "qwen3_5_moe"):
        return _read_qwen(config, vision, text)
    if model_type == "gemma4_unified":
        return _read_unified(config, vision, text)
    return _read_gemma(config, vision, text) if model_type == "gemma4" else None


def _read_qwen(config: Mapping[str, Any], vision: Mapping[str, Any], text: Mapping[str, Any]) -> Tower:
    stated = checked(vision, _QwenVision, "vision_config")
    sections = _rope_field(text, "mrope_section", (11, 11, 10))
    return Tower(
        kind="qwen3_5",
        image_token_id=checked(config.get("image_token_id", 248056), int, "image_token_id"),
        num_layers=stated.depth,
        hidden_size=stated.hidden_size,
        num_heads=stated.num_heads,
        head_size=stated.hidden_size // stated.num_heads,
        mlp_width=stated.intermediate_size,
        patch_elements=3 * stated.temporal_patch_size * stated.patch_size**2,
        merge=stated.spatial_merge_size,
        token_pixels=(stated.patch_size * stated.spatial_merge_size) ** 2,
        usual_tokens=QWEN_IMAGE_TOKENS,
        num_positions=isqrt(stated.num_position_embeddings),
        output_size=stated.out_hidden_size,
        norm_eps=1e-6,
        rope_theta=checked(_rope_field(vision, "rope_theta", 10000.0), float, "vision_config"),
        mrope_sections=checked(sections, tuple[int, int, int], "mrope_section"),
    )


def _read_gemma(config: Mapping[str, Any], vision: Mapping[str, Any], text: Mapping[str, Any]) -> Tower:
    stated = checked(vision, _GemmaVision, "vision_config")
    if stated.use_clipped_linears or stated.num_key_value_heads != stated.num_attention_heads:
        raise ConfigError("A vision tower with clipped linears or shared KV heads is not supported.")
    return Tower(
        kind="gemma4",
        image_token_id=checked(config.get("image_token_id", 258880), int, "image_token_id"),
        num_layers=stated.num_hidden_layers,
        hidden_size=stated.hidden_size,
        num_heads=stated.num_attention_heads,
        head_size=stated.head_dim,
        mlp_width=stated.intermediate_size,
        patch_elements=3 * stated.patch_size**2,
        merge=stated.pooling_kernel_size,
        token_pixels=(stated.patch_size * stated.pooling_kernel_size) ** 2,
        usual_tokens=checked(config.get("vision_soft_tokens_per_image", 280), Count, "vision_soft_tokens_per_image"),
        num_positions=stated.position_embedding_size,
        output_size=checked(text.get("hidden_size", 2304), int, "hidden_size"),
        norm_eps=stated.rms_norm_eps,
        rope_theta=checked(_rope_field(vision, "rope_theta", 100.0), float, "vision_config"),
        standardizes=stated.standardize,
        attends_both_ways=text.get("use_bidirectional_attention") == "vision",
    )


def _read_unified(config: Mapping[str, Any], vision: Mapping[str, Any], text: Mapping[str, Any]) -> Tower:
    """One layer without attention. Its squares of patches are joined pixel by pixel, so each is one larger patch."""
    stated = checked(vision, _UnifiedVision, "vision_config")
    pixels = (stated.patch_size * stated.pooling_kernel_size) ** 2
    return Tower(
        kind="gemma4_unified",
        image_token_id=checked(config.get("image_token_id", 258880), int, "image_token_id"),
        num_layers=1,
        hidden_size=stated.mm_embed_dim,
        num_heads=0,
        head_size=0,
        mlp_width=0,
        patch_elements=3 * pixels,
        merge=1,
        token_pixels=pixels,
        usual_tokens=stated.num_soft_tokens,
        num_positions=stated.mm_posemb_size,
        output_size=checked(text.get("hidden_size", 2304), int, "hidden_size"),
        norm_eps=stated.rms_norm_eps,
        rope_theta=0.0,
        attends_both_ways=text.get("use_bidirectional_attention", "vision") == "vision",
    )


def _rope_field(part: Mapping[str, Any], name: str, default: object) -> object:
    places = part.get("rope_scaling"), part.get("rope_parameters"), part
    return next((place[name] for place in places if isinstance(place, Mapping) and place.get(name)), default)
