import pytest

from xpuray.cli import parse_arguments
from xpuray.config.flags import models_from
from xpuray.config.models import Model, parse_models
from xpuray.config.settings import parse_settings
from xpuray_worker.config import ConfigError


@pytest.fixture
def read(tmp_path, monkeypatch):
    def read(text, *flags):
        (tmp_path / "c.yaml").write_text(text)
        return models_from(parse_arguments(["serve", "--config", "c.yaml", *flags]))

    monkeypatch.chdir(tmp_path)
    return read


def test_entries_take_the_top_level_as_defaults_and_flags_win_over_both(read):
    one, other = read(
        "port: 9000\nmax-model-len: 1k\nseed: 1\nmodels:\n"
        "- {model: a, seed: 2, revision: 0123456, no-enable-prefix-caching: true}\n"
        "- {model: b, served-model-name: 3.10, max_model_len: 2k, on-demand: true}\n",
        *("--seed", "3"),
    )
    assert [(each.name, each.on_demand) for each in (one, other)] == [("a", False), ("3.10", True)]
    assert (one.settings.max_model_len, other.settings.max_model_len) == (1000, 2000)
    assert (one.settings.enable_prefix_caching, other.settings.enable_prefix_caching) == (False, True)
    assert one.settings.revision == "0123456"
    assert {(each.settings.port, each.settings.seed) for each in (one, other)} == {(9000, 3)}


def test_a_list_of_one_is_a_server_of_one_model():
    entry = {"model": "a", "gpu_memory_utilization": 0.5}
    assert parse_models({"models": [entry | {"on_demand": True}]}) == (Model(parse_settings(entry)),)


def test_an_entrys_own_share_of_a_card_is_kept_apart_from_the_limit_for_the_whole_card():
    entries = [{"model": "a", "gpu_memory_utilization": 0.2}, {"model": "b"}]
    models = parse_models({"gpu_memory_utilization": 0.8, "models": entries})
    assert [(each.card_share, each.settings.gpu_memory_utilization) for each in models] == [(0.2, 0.8), (None, 0.8)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("models:\n- model: a\n- model: b\n  seed: x\n", r"line 4, entry 2 of models \(b\): --seed cannot be"),
        ("models:\n- model: a\n  sead: 1\n", r"line 3, entry 1 of models \(a\): There is no setting 'sead'"),
        ("models:\n- model: a\n  api-key: k\n", "line 3, entry 1 .* for the whole server"),
        ("models:\n- model: a\n- seed: 1\n", "line 3, entry 2 of models: It names no model"),
        ("models:\n- model: a\n- model: a\n", "line 3, entry 2 .* 'a' is taken by entry 1"),
        ("models:\n- model: a\n- {model: b, enable-lora: true, lora-modules: a=p}\n", "'a' is taken by entry 1"),
        ("models:\n- model: a\n  on_demand: maybe\n", "line 3, .* true or false"),
        ("models:\n- {model: a, on_demand: true, data-parallel-size: 2}\n", "line 2, .* has one replica"),
        ("models:\n- model: a\n  max-loras: 1\n  max_loras: 2\n", "line 4: max_loras is already set on line 3"),
        ("model: a\nmodels:\n- model: b\n", "line 1: model is given beside a list"),
        ("models:\n- model: a\n- {model: b, served-model-name: ''}\n", "line 3, entry 2 .* is empty"),
        ("models:\n- a\n", "line 2: An entry of models"),
        ("models: []\n", "line 1: models should be a list"),
    ],
)
def test_an_error_names_the_entry_and_its_line(read, text, message):
    with pytest.raises(ConfigError, match=message):
        read(text)
