"""What a family's file declares, and how a config is read through it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from xpuray_worker.config import ConfigError
from xpuray_worker.models.architecture import Architecture
from xpuray_worker.models.blocks import Attention, Layer
from xpuray_worker.models.fields import Config, checked

_ROPE_FIELDS = ("rope_scaling", "rope_parameters")
_TIED = "tie_word_embeddings"


class Family(NamedTuple):
    name: str  # as in the config's `architectures`
    model_type: str
    layers: Callable[[Config], Iterable[Layer]]
    defaults: Mapping[str, Any]  # fill in what a config leaves out
    fixed: Mapping[str, Any] = {}  # hold whatever a config says, as in transformers
    synonyms: Mapping[str, str] = {}  # from its own name for a field to the usual one
    multimodal: tuple[str, str] | None = None  # name and model_type of the form with a vision tower
    layer_types: tuple[str, ...] = ("full_attention", "sliding_attention")
    norm_offset: float = 0.0
    activations: tuple[str, ...] = ("silu", "swish")  # the names that a config may give its own
    extras: Callable[[Config], Mapping[str, Any]] = lambda _: {}  # more fields of the `Architecture`

    def read(self, stated: Mapping[str, Any]) -> Architecture:
        values = self._values(stated)
        config = checked({**values, "values": values}, Config, "config.json")
        self._refuse_unsupported(config)
        layers = {f"model.layers.{index}": layer for index, layer in enumerate(self.layers(config))}
        ropes = {layer.mixer.rope for layer in layers.values() if isinstance(layer.mixer, Attention)}
        return Architecture(
            name=self.name,
            layers=layers,
            hidden_size=config.hidden_size,
            vocab_size=config.vocab_size,
            max_context=min(rope.max_context(config.max_position_embeddings) for rope in ropes),
            checkpoint_dtype=config.dtype or config.torch_dtype,
            norm_eps=config.rms_norm_eps,
            norm_offset=self.norm_offset,
            tied_embeddings=config.tie_word_embeddings,
            quantization_config=config.quantization_config or None,
            num_mtp_layers=config.mtp_num_hidden_layers or 0,
            **self.extras(config),
        )

    def _values(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """The language model's fields, under their usual names."""
        stated = dict(config)
        if self.multimodal and config.get("text_config") is not None:
            stated = _text_part(config)
        elif self.multimodal and "hidden_size" not in config and config.get("model_type") != self.model_type:
            raise ConfigError("config.json has no text_config, and so no sizes. Restore the model's own config.json.")
        for own, usual in self.synonyms.items():
            if own in stated and stated.setdefault(usual, stated[own]) != stated[own]:
                raise ConfigError(f"config.json gives {own} and {usual}, which mean the same, two values. Remove one.")
        return {**self.defaults, **stated, **self.fixed}

    def _refuse_unsupported(self, config: Config) -> None:
        if config.hidden_act not in self.activations:
            raise ConfigError(
                f"The activation {config.hidden_act!r} is not supported. Serve a model that uses {self.activations[0]}."
            )
        if not config.is_causal:
            raise ConfigError("This model attends in both directions (is_causal is false). Serve a causal model.")
        if config.layer_types is not None and len(config.layer_types) != config.num_hidden_layers:
            raise ConfigError(
                f"config.json has {len(config.layer_types)} layer_types for {config.num_hidden_layers} layers. "
                "Give one for each layer."
            )
        if foreign := [kind for kind in config.layer_types or () if kind not in self.layer_types]:
            raise ConfigError(
                f"A {self.model_type} model has no {foreign[0]} layers. Correct layer_types in config.json."
            )


def _text_part(config: Mapping[str, Any]) -> dict[str, Any]:
    text = dict(checked(config["text_config"], dict[str, Any], "text_config"))
    for name in _ROPE_FIELDS:
        outer = config.get(name)
        if isinstance(outer, dict) and "factor" in outer and outer not in map(text.get, _ROPE_FIELDS):
            raise ConfigError(f"config.json has {name} outside text_config, where it has no effect. Move it inside.")
    # Qwen states the dtype inside and the quantization outside. Tools that convert a model write both outside.
    text["dtype"] = config.get("dtype") or config.get("torch_dtype") or text.get("dtype")
    text["quantization_config"] = config.get("quantization_config") or text.get("quantization_config")
    # transformers reads the outer one for the whole model and the inner one for its text part. Either is safe to
    # believe, since a head that the checkpoint stores is used all the same.
    ties = [each for each in (config.get(_TIED), text.pop(_TIED, None)) if each is not None]
    if ties:
        text[_TIED] = ties[0] or ties[-1]
    return text
