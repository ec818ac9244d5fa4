import pytest
import torch
import transformers

from xpuray_worker.config import ConfigError, EngineSettings
from xpuray_worker.models.encoder import is_encoder, read_encoder
from xpuray_worker.scheduling.encoder.limits import check_encoder_config

LARGE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}


@pytest.mark.parametrize("architecture", ["BertForSequenceClassification", "XLMRobertaForSequenceClassification"])
def test_the_weights_are_counted_as_transformers_has_them(architecture):
    kind = getattr(transformers, architecture)
    config = kind.config_class(**LARGE, num_labels=1, architectures=[architecture])
    with torch.device("meta"):
        model = kind(config)
    assert read_encoder(config.to_dict()).weight_bytes(4) == 4 * model.num_parameters()


def test_roberta_has_two_positions_fewer_than_its_table():
    config = {"model_type": "xlm-roberta", "max_position_embeddings": 8194, "pad_token_id": 1}
    assert is_encoder(config) and read_encoder(config).max_positions == 8192
    assert read_encoder(config | {"model_type": "bert"}).max_positions == 8194


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"position_embedding_type": "alibi"}, "alibi"),
        ({"hidden_act": "relu"}, "relu"),
        ({"is_decoder": True}, "is_decoder"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"num_attention_heads": 7}, "heads"),
        ({"architectures": ["JinaBertForMaskedLM"]}, "JinaBertForMaskedLM"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
    ],
)
def test_a_variant_that_would_come_out_wrong_is_refused(changes, words):
    with pytest.raises(ConfigError, match=words):
        read_encoder({"model_type": "bert"} | changes)


def test_tensor_parallelism_is_refused_by_name():
    with pytest.raises(ConfigError, match="--tensor-parallel-size"):
        check_encoder_config(EngineSettings(model="any"), world_size=2)
