"""BERT, RoBERTa and XLM-RoBERTa in plain data: their tensors, and the memory that they take."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import msgspec

from xpuray_worker.config import ConfigError
from xpuray_worker.models.fields import Count, NotNegative, Positive, checked
from xpuray_worker.models.tensors import Slice

Activation = Literal["gelu", "gelu_tanh"]

CLASS_PREFIXES = {"bert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta", "camembert": "Camembert"}
CLASSIFIER = "ForSequenceClassification"  # how the name of such an architecture ends
_CLASS_SUFFIXES = ("Model", "ForMaskedLM", "ForPreTraining", CLASSIFIER)
CONVERTIBLE_SUFFIXES = ("ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice")  # into embedders
_ACTIVATIONS: dict[str, Activation] = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


class Affine(NamedTuple):
    """Modules with a weight of this shape and a bias, one below the other. A norm's shape has one dimension."""

    modules: tuple[str, ...]
    shape: tuple[int, ...]

    @property
    def weights(self) -> list[Slice]:
        return [Slice(f"{module}.weight", self.shape) for module in self.modules]

    @property
    def biases(self) -> list[Slice]:
        return [weight.bias for weight in self.weights]

    @property
    def num_elements(self) -> int:
        return len(self.modules) * (math.prod(self.shape) + self.shape[0])


class EncoderLayer(NamedTuple):
    """Each norm comes after its block, and takes the block's output plus its input."""

    query_key_value: Affine
    attention_output: Affine
    attention_norm: Affine
    up: Affine
    down: Affine
    output_norm: Affine


@dataclass(frozen=True, kw_only=True)
class Encoder:
    """Tensors are named without the `bert.` or `roberta.` that some checkpoints put before them."""

    is_roberta: bool
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_token_types: int
    num_position_rows: int
    padding_id: int  # RoBERTa counts positions from the one after it, and gives this token that position
    activation: Activation
    norm_eps: float
    num_labels: int  # 0 without a classifier
    checkpoint_dtype: str  # float16 for a checkpoint in float32: it is eight times as exact as bfloat16, and suffices

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_heads

    @property
    def first_position(self) -> int:
        return self.padding_id + 1 if self.is_roberta else 0

    @property
    def max_positions(self) -> int:
        return self.num_position_rows - self.first_position

    @property
    def embeddings(self) -> list[Slice]:
        """Of tokens, positions and token types. Their sum is normalized."""
        rows = {"word": self.vocab_size, "position": self.num_position_rows, "token_type": self.num_token_types}
        return [Slice(f"embeddings.{kind}_embeddings.weight", (rows[kind], self.hidden_size)) for kind in rows]

    @property
    def embedding_norm(self) -> Affine:
        return Affine(("embeddings.LayerNorm",), (self.hidden_size,))

    @property
    def layers(self) -> list[EncoderLayer]:
        hidden, inner = self.hidden_size, self.intermediate_size
        return [
            EncoderLayer(
                Affine(tuple(f"{name}.attention.self.{each}" for each in ("query", "key", "value")), (hidden, hidden)),
                Affine((f"{name}.attention.output.dense",), (hidden, hidden)),
                Affine((f"{name}.attention.output.LayerNorm",), (hidden,)),
                Affine((f"{name}.intermediate.dense",), (inner, hidden)),
                Affine((f"{name}.output.dense",), (hidden, inner)),
                Affine((f"{name}.output.LayerNorm",), (hidden,)),
            )
            for name in (f"encoder.layer.{index}" for index in range(self.num_layers))
        ]

    @property
    def classifier(self) -> tuple[Affine, Affine]:
        """The first token goes through both, with a tanh between them. They are held in float32."""
        hidden = self.hidden_size
        dense, output = (
            ("classifier.dense", "classifier.out_proj") if self.is_roberta else ("pooler.dense", "classifier")
        )
        return Affine((dense,), (hidden, hidden)), Affine((output,), (self.num_labels, hidden))

    def weight_bytes(self, item_bytes: int) -> int:
        affines = [self.embedding_norm, *(affine for layer in self.layers for affine in layer)]
        body = sum(math.prod(table.shape) for table in self.embeddings) + sum(each.num_elements for each in affines)
        return body * item_bytes + 4 * sum(each.num_elements for each in self.classifier if self.num_labels)

    def step_bytes(self, num_tokens: int, item_bytes: int) -> int:
        """An upper bound on a step's activations, with two copies of the hidden states in float32."""
        return num_tokens * ((6 * self.hidden_size + 2 * self.intermediate_size) * item_bytes + 8 * self.hidden_size)


class _Config(msgspec.Struct, kw_only=True):
    """With the defaults of transformers."""

    model_type: str
    architectures: list[str] | None = None
    vocab_size: Count = 30522
    hidden_size: Count = 768
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 12
    max_position_embeddings: Count = 512
    type_vocab_size: Count = 2
    pad_token_id: NotNegative | None = None
    hidden_act: str = "gelu"
    layer_norm_eps: Positive = 1e-12
    position_embedding_type: str = "absolute"
    is_decoder: bool = False
    num_labels: Count | None = None
    id2label: dict[Any, Any] | None = None
    dtype: str | None = None
    torch_dtype: str | None = None
    quantization_config: dict[str, Any] | None = None


def is_encoder(config: Mapping[str, Any]) -> bool:
    return str(config.get("model_type")) in CLASS_PREFIXES


def read_encoder(config: Mapping[str, Any]) -> Encoder:
    """Takes the config.json of a model that `is_encoder`."""
    fields = checked(config, _Config, "config.json")
    prefix, names = CLASS_PREFIXES[fields.model_type], fields.architectures or []
    known = [prefix + suffix for suffix in _CLASS_SUFFIXES]
    if names and not {*known, *(prefix + suffix for suffix in CONVERTIBLE_SUFFIXES)}.intersection(names):
        raise ConfigError(
            f"The architecture {', '.join(names)} is not supported. Serve a model of one of: {', '.join(known)}."
        )
    _refuse_variants(fields)
    num_labels = fields.num_labels or len(fields.id2label or ()) or 2
    encoder = Encoder(
        is_roberta=fields.model_type != "bert",
        vocab_size=fields.vocab_size,
        hidden_size=fields.hidden_size,
        intermediate_size=fields.intermediate_size,
        num_layers=fields.num_hidden_layers,
        num_heads=fields.num_attention_heads,
        num_token_types=fields.type_vocab_size,
        num_position_rows=fields.max_position_embeddings,
        padding_id=1 if fields.pad_token_id is None else fields.pad_token_id,
        activation=_ACTIVATIONS[fields.hidden_act],
        norm_eps=fields.layer_norm_eps,
        num_labels=num_labels if any(name.endswith(CLASSIFIER) for name in names) else 0,
        checkpoint_dtype="bfloat16" if (fields.dtype or fields.torch_dtype) == "bfloat16" else "float16",
    )
    if encoder.max_positions < 1:
        raise ConfigError("The model's max_position_embeddings leaves no room for a token. Correct its config.json.")
    return encoder


def _refuse_variants(fields: _Config) -> None:
    variants = {
        f"the position_embedding_type {fields.position_embedding_type}": fields.position_embedding_type != "absolute",
        f"the hidden_act {fields.hidden_act}": fields.hidden_act not in _ACTIVATIONS,
        "is_decoder": fields.is_decoder,
        "a quantization_config": fields.quantization_config,
        "a hidden_size that its heads do not divide": fields.hidden_size % fields.num_attention_heads,
    }
    for variant, is_present in variants.items():
        if is_present:
            raise ConfigError(f"An encoder with {variant} is not supported. Serve a plain BERT or XLM-RoBERTa model.")
