import asyncio
import json
import shutil
import tomllib
from pathlib import Path

import httpx
import msgspec
import openai
import pytest

from tests.support.local_server import serve
from tests.support.scripted import ScriptedService
from xpuray.api.app import build_api
from xpuray.api.logprobs import LogprobWriter
from xpuray.api.replicas import SingleReplica
from xpuray.config.settings import Settings
from xpuray.metrics import Snapshot
from xpuray.requests.input_processor import InputProcessor
from xpuray.requests.sampling_params import SamplingParams
from xpuray_worker.config import ConfigError
from xpuray_worker.protocol.messages import Logprobs


def test_models_lists_every_name_with_the_context_length(client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [("small", 512), ("alias", 512)]


def test_health_liveness_and_status_are_the_services(http, service, monkeypatch):
    assert [http.get(path).status_code for path in ("/health", "/live")] == [200, 200]
    assert http.get("/status").json().keys() == service.status().keys()
    monkeypatch.setattr(service, "refusal", RuntimeError())
    assert [http.get(path).status_code for path in ("/health", "/live")] == [503, 200]
    monkeypatch.setattr(service, "live", False)
    assert http.get("/live").status_code == 503


def test_the_other_probes_follow_health(http, service, monkeypatch):
    probes = [("GET", "/ping"), ("POST", "/ping"), ("GET", "/health_generate")]
    assert {http.request(*probe).status_code for probe in probes} == {200}
    monkeypatch.setattr(service, "refusal", RuntimeError())
    assert {http.request(*probe).status_code for probe in probes} == {503}


def test_version_is_the_projects(http):
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    assert http.get("/version").json() == {"version": project["version"]}


def test_status_shows_the_apis_fallbacks_after_the_workers(http, service, monkeypatch):
    monkeypatch.setattr(service, "status", lambda: {"replicas": [{"fallbacks": ["A kernel."]}]})
    of_workers, of_template = http.get("/status").json()["replicas"][0]["fallbacks"]
    assert of_workers == "A kernel."
    assert "tools" in of_template


def test_the_metric_counts_the_apis_fallbacks_and_no_note_on_the_template(settings):
    service = ScriptedService(settings.model)
    service.metrics = lambda: [Snapshot(model_name="small", state="ready", is_healthy=True, num_fallbacks=2)]
    replica = SingleReplica(service, is_open=True)
    build_api(settings, service, ["A proxy."], replica)
    own, note = asyncio.run(replica.status())["replicas"][0]["fallbacks"]
    assert own == "A proxy." and "chat template" in note
    assert [each.num_fallbacks for each in asyncio.run(replica.metrics())] == [3]


def test_embeddings_are_refused_by_name(client):
    with pytest.raises(openai.BadRequestError, match="no embeddings"):
        client.embeddings.create(model="small", input="Hello")


def test_tokenize_agrees_with_transformers_and_detokenize_undoes_it(http, oracle):
    text = "<|im_start|> Snow  falls , 雪🦉\n"
    answer = http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    assert answer["tokens"] == oracle.tokenizer.encode(text)
    assert answer["token_strs"] == oracle.tokenizer.tokenize(text)
    assert (answer["count"], answer["max_model_len"]) == (len(answer["tokens"]), 512)
    assert http.post("/detokenize", json={"tokens": answer["tokens"]}).json() == {"prompt": text}
    assert http.post("/detokenize", json={"tokens": [-1]}).status_code == 400
    assert "at most 262,144 ids" in http.post("/detokenize", json={"tokens": [1] * 262_145}).text


def test_without_a_tokenizer_only_token_ids_work(settings, service, http):
    body = {"prompt": [504, 2365], "max_tokens": 3, "temperature": 0}
    expected = http.post("/v1/completions", json=body | {"return_token_ids": True}).json()["choices"][0]["token_ids"]
    with serve(settings.model_copy(update={"skip_tokenizer_init": True}), service) as url:
        with httpx.Client(base_url=url, timeout=60, trust_env=False) as bare:
            lines = bare.post("/v1/completions", json=body | {"stream": True}).text.splitlines()
            refusals = [bare.post("/v1/completions", json=body | more) for more in ({"prompt": "a"}, {"stop": "a"})]
        chunks = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]
    assert [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]] == expected
    assert all("skip_tokenizer_init" in refusal.json()["error"]["message"] for refusal in refusals)


def test_minus_infinity_is_written_as_a_finite_number():
    scores = Logprobs(float("-inf"), [1], [float("-inf")])
    writer = LogprobWriter(None, as_ids=True)
    written = writer.for_completion([2], [scores], [0], 1), writer.for_chat([2], [scores])
    completion, chat = msgspec.json.decode(msgspec.json.encode(written))
    assert completion["top_logprobs"] == [{"token_id:1": -9999, "token_id:2": -9999}]
    assert chat["content"][0]["logprob"] == -9999


@pytest.fixture
def admit(small_model, service, tmp_path):
    """The sampling that a server gives its first request, under a generation config."""
    shutil.copy(Path(small_model) / "config.json", tmp_path)

    def admit(generation, params, **settings):
        (tmp_path / "generation_config.json").write_text(json.dumps(generation))
        input_processor = InputProcessor(Settings(model=str(tmp_path), skip_tokenizer_init=True, **settings))
        return input_processor.admit([1], params, service.capacity)[0].sampling

    return admit


def test_defaults_and_end_tokens_come_from_the_generation_config(admit):
    generation = {"temperature": 0.6, "top_k": 20, "top_p": None, "max_new_tokens": 99, "eos_token_id": [7, 8]}
    sampling = admit(generation, SamplingParams(max_tokens=None, top_k=5))
    assert (sampling.temperature, sampling.top_k, sampling.top_p, sampling.max_tokens) == (0.6, 5, 1, 99)
    assert sampling.stop_token_ids == (2, 7, 8)
    neutral = admit(generation, SamplingParams(max_tokens=None), generation_config="vllm")
    assert (neutral.temperature, neutral.top_k, neutral.max_tokens, neutral.stop_token_ids) == (1, 0, 511, (2, 7, 8))


def test_a_bad_generation_config_is_refused_at_start_up(admit):
    with pytest.raises(ConfigError, match=r"temperature.*--generation-config vllm"):
        admit({"temperature": -1}, SamplingParams())


def test_the_seed_setting_fixes_the_seeds_of_unseeded_requests(admit):
    first, again, other = (admit({}, SamplingParams(), seed=seed).seed for seed in (0, 0, 1))
    assert first == again != other
