import json
import pickle
import shlex

import pytest

from xpuray import LLM
from xpuray.cli import parse_arguments
from xpuray.config.flags import settings_from
from xpuray.config.settings import parse_settings
from xpuray_worker.config import ConfigError, SpeculativeConfig

MTP = {"method": "mtp", "num_speculative_tokens": 3}


def from_flags(line):
    return settings_from(parse_arguments(["serve", "m", *shlex.split(line)]))


def from_keys(given, **more):
    return parse_settings({"model": "m", "speculative_config": given, **more}, environ={})


@pytest.mark.parametrize(
    "flags",
    [
        f"--speculative-config '{json.dumps(MTP)}'",
        f"--speculative_config='{json.dumps(MTP)}' --num-speculative-tokens 3",
        """-sc '{"method": "eagle"}' -sc.method qwen3_5_mtp -sc.num-speculative-tokens=3""",
        "--spec-method mtp --spec-tokens 3 --speculative-model None",
    ],
)
def test_every_spelling_of_the_flag_reaches_the_engine(caplog, flags):
    assert from_flags(flags).engine_config("cpu").speculative_config == SpeculativeConfig(**MTP)
    assert not caplog.messages


def test_a_file_takes_a_table_or_json_and_names_the_line_of_a_mistake(tmp_path):
    file = tmp_path / "c.yaml"
    for text in ("\n  method: mtp\n  num_speculative_tokens: 3\n  model:", f" '{json.dumps(MTP)}'"):
        file.write_text(f"speculative-config:{text}\n")
        assert from_flags(f"--config {file}").speculative_config == SpeculativeConfig(**MTP)
    file.write_text("port: 8000\nspeculative-config: {metod: mtp}\n")
    with pytest.raises(ConfigError, match=r"line 2: .* Did you mean method"):
        from_flags(f"--config {file}")


def test_the_old_flags_ask_for_a_text_match():
    line = "--speculative-model [ngram] --num-speculative-tokens 5 --ngram-prompt-lookup-max 4"
    wanted = SpeculativeConfig(method="ngram", num_speculative_tokens=5, prompt_lookup_max=4)
    assert from_flags(line).speculative_config == wanted


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        *((nothing, {}) for nothing in (None, "None", "null", "", {}, {"method": None, "model": None})),
        (SpeculativeConfig(**MTP), MTP),
        ({"method": "qwen3_next_mtp"}, {"method": "mtp"}),
        ({"method": "ngram_gpu"}, {"method": "ngram"}),
        ({"model": "ngram"}, {"method": "ngram"}),
        ({"method": "ngram", "model": "[ngram]"}, {"method": "ngram"}),
        ({"model": "owner/drafter", "revision": 123}, {"model": "owner/drafter", "revision": "123"}),
        ({"method": "none", "model": "owner/drafter"}, {"method": "none"}),
    ],
)
def test_vllms_values_are_read_without_a_notice(caplog, given, wanted):
    assert from_keys(given).speculative_config == SpeculativeConfig(**wanted)
    assert not caplog.messages


def test_a_drafters_folder_is_found_from_any_working_directory(tmp_path, monkeypatch):
    (tmp_path / "drafter").mkdir()
    monkeypatch.chdir(tmp_path)
    assert from_keys({"model": "./drafter"}).speculative_config.model == str(tmp_path / "drafter")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("rejection_sample_method", "synthetic"),
        ("rejection_sample_method", "fly"),
        ("synthetic_acceptance_length", 3.2),
        ("num_speculative_tokens_per_batch_size", [[1, 8, 3]]),
        ("draft_lm_head_quantization", "nvfp4"),
        ("quantization", "bitsandbytes"),
        ("model", "owner/drafter"),
    ],
)
def test_a_key_that_is_not_honoured_gets_one_notice(caplog, key, value):
    settings = from_keys({"method": "ngram", key: value})
    assert (settings.speculative_config, settings.fallbacks) == (SpeculativeConfig(method="ngram"), ())
    [notice] = caplog.messages
    assert notice.startswith(f"--speculative-config.{key} has no effect")


@pytest.mark.parametrize(
    ("given", "wanted", "words"),
    [
        *((MTP | {"method": each, "model": "a/b"}, {}, each) for each in ("eagle", "medusa", "dspark", "my.drafter")),
        ({"method": "dflash", "subfolder": "draft"}, {}, "subfolder"),
        (MTP | {"num_speculative_tokens": "64"}, MTP | {"num_speculative_tokens": 31}, "from 64 to 31"),
    ],
)
def test_what_only_vllm_can_do_falls_back_aloud(caplog, given, wanted, words):
    settings = pickle.loads(pickle.dumps(from_keys(given)))
    assert settings.speculative_config == SpeculativeConfig(**wanted)
    assert list(settings.fallbacks) == caplog.messages and words in caplog.text


@pytest.mark.parametrize(
    ("given", "way_out"),
    [
        ({"num_speculative_token": 3}, "Did you mean num_speculative_tokens?"),
        ({"method": "ngarm"}, "Did you mean ngram?"),
        ({"method": "mtp", "model": "ngram"}, "Leave the model out"),
        ({"method": "dflash"}, "Add --speculative-config.model"),
        ({"prompt_lookup_min": 5, "prompt_lookup_max": 2}, "Swap them"),
        ({"num_speculative_tokens": 0}, "give --speculative-config.method none"),
        ({"num_speculative_tokens": True}, ".num_speculative_tokens cannot be True: it should be a number"),
        ({"model": ["a"]}, ".model cannot be ['a']"),
        ("{method: mtp}", "in single quotes"),
        ("[1]", "a JSON object"),
    ],
)
def test_a_mistake_is_refused_with_the_way_out_before_anything_loads(given, way_out):
    with pytest.raises(ConfigError) as refusal:
        LLM("m", speculative_config=given)
    assert way_out in str(refusal.value)


def test_a_flag_may_not_contradict_its_key():
    with pytest.raises(ConfigError, match="num_speculative_tokens and --spec-tokens set the same thing"):
        from_keys(MTP, spec_tokens=4)
