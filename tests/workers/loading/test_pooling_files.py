"""What a checkpoint and the flags say of embeddings and scores."""

import json

import pytest

from tests.support.tiny_qwen_poolers import VLLM_OVERRIDES, write_modules
from xpuray_worker.config import ConfigError, EngineSettings
from xpuray_worker.loading.pooling import find_pooler, read_decoder

BERT = {"architectures": ["BertModel"], "model_type": "bert", "hidden_size": 384}
CROSS = BERT | {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
QWEN = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "hidden_size": 1024}
LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
LAST = {"Pooling": {"pooling_mode": "lasttoken"}, "Normalize": None}
LOGIT_SCORE = {"LogitScore": {"true_token_id": 9, "false_token_id": 2}}
IDENTITY = "torch.nn.modules.linear.Identity"


@pytest.fixture
def read(tmp_path):
    def read(config, modules=None, files=None, *, reader=find_pooler, **flags):
        for name, content in {"config.json": config, **(files or {})}.items():
            (tmp_path / name).write_text(json.dumps(content))
        if modules is not None:
            write_modules(tmp_path, **modules)
        return reader(tmp_path, EngineSettings(model=str(tmp_path), **flags))

    return read


@pytest.mark.parametrize(
    ("config", "modules", "flags"),
    [
        (QWEN, None, {}),
        (QWEN | {"id2label": {"0": "A"}, "is_matryoshka": "no matter"}, {}, {}),
        ({"model_type": "qwen3"}, None, {}),
        ({"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"}, None, {}),
        ({"architectures": ["Qwen3_5ForConditionalGeneration"], "model_type": "qwen3_5"}, None, {"convert": "none"}),
        (QWEN, LAST, {"runner": "generate"}),
    ],
)
def test_a_chat_model_is_not_taken_for_an_embedder(read, config, modules, flags):
    assert read(config, modules, {"config_sentence_transformers.json": "damaged"}, **flags) is None


@pytest.mark.parametrize(
    ("config", "modules", "flags", "expected"),
    [
        (BERT, {"Pooling": {"pooling_mode_cls_token": True}, "Normalize": None}, {}, ("CLS", True)),
        (BERT, {"Pooling": {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}}, {}, ("MEAN", False)),
        (BERT, {"Pooling": {"pooling_mode": ["mean"]}}, {"pooler_config": {"normalize": True}}, ("MEAN", True)),
        (BERT, {"Pooling": {"pooling_mode": "max"}}, {"pooler_config": {"pooling_type": "CLS"}}, ("CLS", False)),
        (BERT | {"architectures": ["BertForMaskedLM"]}, None, {}, ("CLS", True)),
        (QWEN, LAST, {}, ("LAST", True)),
        (QWEN, LAST, {"task": "score"}, ("LAST", True)),
        (QWEN | {"architectures": ["Qwen3Model"]}, None, {}, ("LAST", True)),
        (LLAMA, None, {"runner": "pooling"}, ("LAST", True)),
        (LLAMA, None, {"task": "embedding"}, ("LAST", True)),
    ],
)
def test_an_embedder_pools_as_its_files_or_the_flags_say(read, config, modules, flags, expected):
    pooler = read(config, modules, **flags)
    assert (pooler.task, pooler.method, pooler.normalize) == ("embed", *expected)


@pytest.mark.parametrize(
    ("config", "modules", "files", "flags", "expected"),
    [
        (CROSS, None, None, {}, (True, None)),
        (CROSS, None, None, {"pooler_config": {"use_activation": False}}, (False, None)),
        (CROSS | {"sbert_ce_default_activation_function": IDENTITY}, None, None, {}, (False, None)),
        (CROSS | {"sentence_transformers": {"activation_fn": IDENTITY}}, None, None, {}, (False, None)),
        (CROSS, {}, {"config_sentence_transformers.json": {"activation_fn": IDENTITY}}, {}, (False, None)),
        (QWEN, None, None, {"hf_overrides": VLLM_OVERRIDES}, (True, ("no", "yes"))),
        (QWEN, LOGIT_SCORE, None, {}, (True, (2, 9))),
    ],
)
def test_a_reranker_has_its_own_activation_and_tokens(read, config, modules, files, flags, expected):
    pooler = read(config, modules, files, **flags)
    assert (pooler.task, pooler.size, pooler.sigmoid, pooler.label_tokens) == ("score", 1, *expected)


def test_length_prompts_and_sizes_come_from_the_files(read):
    files = {
        "sentence_xlm-roberta_config.json": {"max_seq_length": 256, "do_lower_case": True},
        "tokenizer_config.json": {"model_max_length": 512},
        "config_sentence_transformers.json": {"prompts": {"query": "q: ", "doc": ""}, "default_prompt_name": "query"},
    }
    pooler = read(BERT | {"matryoshka_dimensions": [64, 128]}, LAST, files)
    assert (pooler.max_length, pooler.lowercase, pooler.default_prompt) == (256, True, "q: ")
    assert (pooler.is_matryoshka, pooler.matryoshka_dimensions) == (True, (64, 128))


@pytest.mark.parametrize(("config", "modules"), [(CROSS, {}), (QWEN, LOGIT_SCORE)])
def test_a_reranker_keeps_the_prompt_that_it_was_trained_with(read, config, modules):
    stated = {"prompts": {"law": "Find the statute"}, "default_prompt_name": "law"}
    pooler = read(config, modules, {"config_sentence_transformers.json": stated})
    assert (pooler.prompts, pooler.default_prompt) == (stated["prompts"], "Find the statute")


def test_a_reranker_is_not_put_in_a_template_that_it_was_not_trained_with(read):
    pair = '{{ messages | selectattr("role", "eq", "document") | first }}'
    assert read(QWEN, LOGIT_SCORE, {"chat_template.jinja": f"Judge whether the Document meets ... {pair}"}).size == 1
    with pytest.raises(ConfigError, match="template of its own"):
        read(QWEN, files={"chat_template.jinja": f"Answer 0 or 1. {pair}"})
    assert read(QWEN, convert="classify").label_tokens == (2, 9)


def test_an_empty_prompt_can_be_named_and_is_nothing_to_leave_out_of_the_pooling(read):
    modules = {"Pooling": {"pooling_mode": "mean", "include_prompt": False}}
    pooler = read(BERT, modules, {"config_sentence_transformers.json": {"prompts": {"query": None, "document": ""}}})
    assert pooler.prompts == {"query": "", "document": ""}


def test_an_encoder_is_not_guessed_at_in_a_cache_that_may_lack_its_files(tmp_path):
    (folder := tmp_path / "snapshots" / "abc").mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(BERT))
    with pytest.raises(ConfigError, match="Start once with the network"):
        find_pooler(folder, EngineSettings(model="acme/bert"))
    assert find_pooler(folder, EngineSettings(model="acme/bert", pooler_config={"pooling_type": "MEAN"}))


@pytest.mark.parametrize(("flags", "length"), [({}, 8192), ({"max_model_len": 9000}, 32768)])
def test_a_decoder_takes_the_saved_length_unless_one_is_given(read, flags, length):
    files = {"tokenizer_config.json": {"model_max_length": 8192}}
    assert read(QWEN, LAST, files, reader=read_decoder, **flags).max_context == length


@pytest.mark.parametrize(
    ("config", "modules", "flags", "words"),
    [
        (QWEN, None, {"runner": "generate", "convert": "embed"}, "--runner generate and --convert embed contradict"),
        (QWEN, None, {"task": "score", "convert": "embed"}, "contradict"),
        (QWEN, None, {"pooler_config": {"normalize": True}}, "has no effect"),
        (BERT, None, {"task": "generate"}, "BertModel model cannot generate"),
        (BERT, None, {"convert": "classify"}, "no classifier"),
        (BERT, LAST | {"Dense": None}, {}, "Dense module"),
        (BERT, {"Pooling": {"pooling_mode": ["cls", "mean"]}}, {}, "pools by cls and mean"),
        (BERT, {"Pooling": None}, {}, "1_Pooling/config.json is missing"),
        (BERT, None, {"pooler_config": {"dimensions": 385}}, "at most 384"),
        (BERT | {"architectures": ["BertForTokenClassification"]}, None, {}, "not supported"),
        (CROSS | {"id2label": {"0": "a", "1": "b", "2": "c"}}, None, {}, "3 labels"),
        (CROSS | {"sbert_ce_default_activation_function": "torch.nn.Tanh"}, None, {}, "torch.nn.Tanh"),
        (QWEN, {"Pooling": {"pooling_mode": "mean"}}, {}, "MEAN pooling is supported only for"),
        (QWEN, LAST, {"pipeline_parallel_size": 2}, "--pipeline-parallel-size does not work"),
        (QWEN, LAST, {"enable_lora": True}, "--enable-lora does not work"),
        (QWEN, LAST, {"speculative_config": {"method": "ngram"}}, "--speculative-config does not work"),
        (QWEN | {"auto_map": {"AutoModel": "own.Model"}}, LAST, {}, "code of its own"),
        (QWEN | {"is_causal": False}, LAST, {}, "both directions"),
        (LLAMA, None, {"task": "score"}, "Scores from a llama model"),
        (LLAMA | {"architectures": ["LlamaBidirectionalModel"]}, None, {}, "LlamaBidirectionalModel is not supported"),
    ],
)
def test_what_would_come_out_wrong_is_refused_by_name(read, config, modules, flags, words):
    with pytest.raises(ConfigError, match=words):
        read(config, modules, reader=read_decoder, **flags)
