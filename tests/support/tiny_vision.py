"""Tiny random checkpoints with a vision tower, written by transformers, and images for them."""

import sys
from functools import cache
from importlib import import_module
from unittest import mock

import numpy as np
import torch
from PIL import Image

from tests.support.tiny_models import HYBRID, SHAPE, randomize

IMAGE_TOKEN, IMAGE_START, IMAGE_END = 510, 511, 512
UNIFIED = "gemma4-unified"
_TEXT = {name: value for name, value in SHAPE.items() if not name.endswith("token_id")}


def vision_config(kind, **text_overrides):
    """`kind` is "qwen3.5", "gemma4" or `UNIFIED`. Heads of 24 are padded, as the published ones of 72 are."""
    from transformers import Gemma4Config, Gemma4UnifiedConfig, Qwen3_5Config

    sizes = {"hidden_size": 48, "intermediate_size": 56, "patch_size": 4}
    if kind == "qwen3.5":
        vision = sizes | {"depth": 2, "num_heads": 2, "out_hidden_size": 96, "num_position_embeddings": 25}
        tokens = {"vision_start_token_id": IMAGE_START, "vision_end_token_id": IMAGE_END, "video_token_id": 513}
        text = _TEXT | HYBRID | text_overrides
        return Qwen3_5Config(text_config=text, vision_config=vision, image_token_id=IMAGE_TOKEN, **tokens)
    vision = sizes | {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 24}
    vision |= {"position_embedding_size": 256, "standardize": True}
    text = _TEXT | {
        "head_dim": 32,
        "global_head_dim": 64,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "sliding_window": 21,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "use_bidirectional_attention": "vision",
        "final_logit_softcapping": 30.0,
    }
    tokens = {"boi_token_id": IMAGE_START, "eoi_token_id": IMAGE_END, "video_token_id": 513, "audio_token_id": 514}
    if kind == UNIFIED:
        vision = {"patch_size": 4, "mm_embed_dim": 48, "output_proj_dims": 48, "mm_posemb_size": 140}
        text |= {"layer_types": ["full_attention", "sliding_attention", "full_attention"]} | text_overrides
        tokens |= {"video_token_id": 600, "audio_token_id": 601}  # transformers embeds these as padding, if sampled
        return Gemma4UnifiedConfig(text_config=text, vision_config=vision, image_token_id=IMAGE_TOKEN, **tokens)
    return Gemma4Config(text_config=text | text_overrides, vision_config=vision, image_token_id=IMAGE_TOKEN, **tokens)


def image_processor(kind):
    """A token is 8 x 8 pixels for Qwen. Gemma scales every image to about 70 tokens."""
    from transformers import Gemma4ImageProcessorPil, Qwen2VLImageProcessorPil

    if kind != "qwen3.5":
        return Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)
    size = {"shortest_edge": 4 * 64, "longest_edge": 64 * 64}
    return Qwen2VLImageProcessorPil(patch_size=4, size=size, image_mean=[0.4, 0.5, 0.6], image_std=[0.2, 0.3, 0.4])


def make_vision_checkpoint(folder, kind, **text_overrides):
    """Writes it with its preprocessor config, and returns transformers' model."""
    from transformers import AutoModelForImageTextToText

    model = AutoModelForImageTextToText.from_config(vision_config(kind, **text_overrides), attn_implementation="eager")
    generator = torch.Generator().manual_seed(0)
    randomize(model, generator)
    for name, weight in (*model.named_parameters(), *model.named_buffers()):
        is_norm = (("visual" in name and "norm" in name) or "patch_ln" in name) and name.endswith("weight")
        if is_norm or name.endswith(("std_bias", "std_scale")):
            weight.data.copy_(1 + 0.3 * torch.randn(weight.shape, generator=generator))
    model.eval().save_pretrained(folder)
    image_processor(kind).save_pretrained(folder)
    if kind == UNIFIED:
        model.register_forward_pre_hook(_with_masks_for_generate, with_kwargs=True)
    return model


def _with_masks_for_generate(model, args, kwargs):
    """The 12B's own masks keep its full layers causal, as in the other Gemma 4. A bare `forward` does not use them."""
    embeds, kinds = model.get_input_embeddings()(kwargs["input_ids"]), kwargs["mm_token_type_ids"]
    masks = model.create_masks_for_generate(model.config, embeds, None, None, None, kinds)
    return args, kwargs | {"attention_mask": masks}


def random_image(height, width, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def processed(kind, image):
    """The tensors that travel to the ranks, and the image's rows and columns of tokens."""
    if kind == UNIFIED:
        inputs = model_inputs(kind, [image])
        columns, rows = (inputs["image_position_ids"][0].amax(0) + 1).tolist()
        return {"pixel_values": (255 * inputs["pixel_values"]).round().to(torch.uint8)}, (rows, columns)
    processor = image_processor(kind)
    raw = processor(image, do_rescale=False, do_normalize=False, return_tensors="pt")
    tensors = {"pixel_values": raw["pixel_values"].to(torch.uint8)}
    if kind == "gemma4":
        columns, rows = (raw["image_position_ids"][0].amax(0) + 1).tolist()
        return tensors, (rows // 3, columns // 3)
    tensors |= {"image_mean": torch.tensor(processor.image_mean), "image_std": torch.tensor(processor.image_std)}
    return tensors, tuple(side // 2 for side in raw["image_grid_thw"][0, 1:].tolist())


def model_inputs(kind, images):
    """What transformers' model takes for these images, beside the tokens."""
    inputs = dict(image_processor(kind)(images, return_tensors="pt"))
    counts = inputs.pop("num_soft_tokens_per_image", None)
    if kind != UNIFIED:
        return inputs
    steps, merged = _unified_steps(), []
    for pixels, places, count in zip(*inputs.values(), map(int, counts), strict=True):
        pixels, places = steps.patches_merge(pixels[: 9 * count], places[: 9 * count], count)
        merged.append(steps.pad_along_first_dim(pixels, places, 70))
    return dict(zip(inputs, map(torch.stack, zip(*merged, strict=True)), strict=True))


@cache
def _unified_steps():
    """The 12B's processor is Gemma 4's, and then merges patches. It imports torchvision, which only its resize uses."""
    with mock.patch.dict(sys.modules, {"torchvision.transforms.v2": mock.MagicMock()}):
        return import_module("transformers.models.gemma4_unified.image_processing_gemma4_unified")
