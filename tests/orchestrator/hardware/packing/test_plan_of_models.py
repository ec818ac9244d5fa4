import json

import pytest
import yaml

from benchmarks.shapes import write_shape
from xpuray.cli import main

GIB = 2**30
BGE_LARGE = {
    "model_type": "bert",
    "architectures": ["BertModel"],
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
}


@pytest.fixture
def entry(tmp_path):
    def write(name, shape, **settings):
        (folder := tmp_path / name).mkdir()
        if shape == "encoder":
            (folder / "config.json").write_text(json.dumps(BGE_LARGE))
        else:
            write_shape(shape, folder)
        return {"model": str(folder), "served_model_name": name, **settings}

    return write


@pytest.fixture
def plan(tmp_path, capsys):
    def run(models, flags, **shared):
        (file := tmp_path / "models.yaml").write_text(yaml.safe_dump({"models": models, **shared}))
        status = main(["plan", "--config", str(file), *flags.split()])
        printed = capsys.readouterr()
        return status, json.loads(printed.out) if "--json" in flags else " ".join((printed.out + printed.err).split())

    return run


def test_a_workstations_models_are_drawn_on_their_cards(entry, plan):
    models = [
        entry("coder", "qwen3.5-27b", tensor_parallel_size=2, quantization="sym_int4", max_model_len=131072),
        entry("chat", "llama-3.1-8b", quantization="fp8", max_model_len=8192),
        entry("embedder", "encoder"),
        entry("spare", "toy", device="cpu"),
    ]
    status, data = plan(models, "--cards 3xB60 --json")
    held = [sorted(place["models"]) for place in data["places"]]
    assert (status, held) == (0, [["coder"], ["coder"], ["chat", "embedder"], ["spare"]])
    shared = data["places"][2]
    assert sum(shared["models"].values()) == pytest.approx(shared["memory_bytes"])
    coder, chat, embedder, _ = data["models"]
    assert embedder["weight_bytes"] == pytest.approx(2 * 334e6, rel=0.01)
    assert chat["cache_tokens"] > 8192 and coder["cache_tokens"] > 131072
    assert chat["weight_bytes"] + chat["working_bytes"] + chat["cache_bytes"] < 0.9 * shared["models"]["chat"]
    _, text = plan(models, "--cards 3xB60")
    assert f"xpu:1, Arc Pro B60, 22.7 GiB [{'#' * 24}] coder 22.7 GiB rank 1" in text


def test_what_does_not_fit_together_is_refused_or_takes_turns(entry, plan):
    models = [entry(name, "llama-3.1-8b", max_model_len=4096) for name in "ab"]
    status, text = plan(models, "--cards 1xB60")
    assert status == 1 and "on_demand: true" in text
    status, text = plan(models, "--cards 1xB60", on_demand=True)
    assert status == 0 and "a displaces b. b displaces a." in text


def test_a_memory_limit_makes_models_take_turns_on_the_cpu(entry, plan):
    models = [entry(name, "toy", on_demand=True, max_model_len=512) for name in "ab"]
    for limit, rivals in ("2GiB", [["b"], ["a"]]), ("4GiB", [[], []]):
        _, data = plan(models, "--json", device="cpu", cpu_memory_limit=limit)
        assert [each["displaces"] for each in data["models"]] == rivals


def test_an_entrys_own_utilization_is_its_part_of_the_card(entry, plan):
    models = [entry("a", "toy", gpu_memory_utilization=0.45), entry("b", "toy")]
    card = plan(models, "--cards 1xB60 --json")[1]["places"][0]
    assert card["models"] == pytest.approx(dict.fromkeys("ab", card["memory_bytes"] / 2))
    models[0]["gpu_memory_utilization"] = 0.01
    status, text = plan(models, "--cards 1xB60")
    assert status == 1 and "its gpu_memory_utilization gives it 0.3" in text


def test_one_embedder_has_a_plan(entry, capsys):
    assert main(["plan", entry("embedder", "encoder")["model"], "--cards", "B580", "--json"]) == 0
    (model,) = json.loads(capsys.readouterr().out)["models"]
    assert model["capacity"]["max_model_len"] == 512 and GIB < model["least_bytes"] < 3 * GIB
