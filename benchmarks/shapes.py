"""Configs of real models, to be run with random weights."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers


def _shape(family: str, layers: int, hidden: int, mlp: int, heads: int, kv: int, vocab: int, context: int) -> Any:
    return {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv,
        "vocab_size": vocab,
        "max_position_embeddings": context,
        "torch_dtype": "bfloat16",
        "transformers_version": "5.17.0",
    }


SHAPES: dict[str, dict[str, Any]] = {
    "llama-3.1-8b": _shape("Llama", 32, 4096, 14336, 32, 8, 128256, 32768),
    "llama-2-7b": _shape("Llama", 32, 4096, 11008, 32, 32, 32000, 4096),
    "qwen2.5-32b": _shape("Qwen2", 64, 5120, 27648, 40, 8, 152064, 32768),
    "toy": _shape("Llama", 2, 64, 128, 4, 2, 512, 32768),
}


def write_shape(name: str, folder: Path) -> str:
    (folder / "config.json").write_text(json.dumps(SHAPES[name]))
    return str(folder)


def write_tokenizer(name: str, folder: Path) -> None:
    """A byte-level one in which every id of the shape is a word."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = alphabet + [f"\u0120w{token}" for token in range(len(alphabet), SHAPES[name]["vocab_size"])]
    tokenizer = Tokenizer(models.BPE({word: token for token, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
