"""Tiny checkpoints in the forms in which Qwen3-Embedding and Qwen3-Reranker are published."""

import json

import torch

from tests.support.byte_tokenizer import make_tokenizer
from tests.support.tiny_models import edit_config, randomize, tiny_config

MARKERS = ("<|im_start|>", "<|im_end|>", "<think>", "</think>")
VLLM_OVERRIDES = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["no", "yes"],
    "is_original_qwen3_reranker": True,
}


def write_modules(folder, **configs):
    """modules.json, with a module for each keyword after the transformer."""
    modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config) in enumerate(configs.items(), 1):
        modules.append({"path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        if config is not None:
            (folder / f"{index}_{kind}").mkdir()
            (folder / f"{index}_{kind}" / "config.json").write_text(json.dumps(config))
    (folder / "modules.json").write_text(json.dumps(modules))


def make_embedder(folder):
    """Its tensors' names lack `model.`, it has no head, and its config says that it generates. Returns the model."""
    model = _save(folder, "AutoModel", tie_word_embeddings=False)
    edit_config(folder, architectures=["Qwen3ForCausalLM"])
    write_modules(folder, Pooling={"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}, Normalize=None)
    return model


def make_reranker(folder, *, is_tied=True):
    return _save(folder, "AutoModelForCausalLM", tie_word_embeddings=is_tied)


def make_converted_reranker(folder):
    return _save(folder, "AutoModelForSequenceClassification", num_labels=1, tie_word_embeddings=False)


def _save(folder, kind, **fields):
    import transformers

    model = getattr(transformers, kind).from_config(tiny_config("qwen3", **fields)).eval()
    randomize(model, torch.Generator().manual_seed(0))
    model.save_pretrained(folder)
    make_tokenizer(folder, MARKERS)
    return model
