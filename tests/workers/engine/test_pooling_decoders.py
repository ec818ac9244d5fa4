"""Qwen3's embedder and reranker in the generating engine. The oracle is transformers, an input at a time."""

from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.byte_tokenizer import make_tokenizer
from tests.support.devices import CardLike
from tests.support.ranks import one_thread, start_ranks
from tests.support.tiny_models import make_checkpoint, random_prompt
from tests.support.tiny_qwen_poolers import VLLM_OVERRIDES, make_converted_reranker, make_embedder, make_reranker
from xpuray_worker.config import ConfigError, EngineConfig
from xpuray_worker.engine.loop import start_engine
from xpuray_worker.protocol.messages import CANARY_ID, Canary, Pooling, Sampling, Submit
from xpuray_worker.running.warm_up import warm_up_plans

POOLED = Sampling(max_tokens=1, pooling=Pooling())
LONG = random_prompt(128, seed=9)  # the whole context
# With 49 tokens, a step of 48 leaves one over.
PROMPTS = [random_prompt(length, seed=length) for length in (49, 1, 7, 16, 100, 3)] + [LONG, LONG[:70], LONG[:64]]
NO, YES = map(make_tokenizer().token_to_id, ("no", "yes"))


@pytest.fixture(autouse=True)
def _quick():
    with one_thread(), torch.no_grad():
        yield


def config_for(folder, **changes):
    sizes = {"block_size": 16, "max_num_seqs": 4, "max_num_batched_tokens": 48, "max_model_len": 128}
    return EngineConfig(model=str(folder), dtype="float32", **sizes | changes)


def vectors_of(outputs):
    assert all(each.finish_reason == "stop" and not each.token_ids for each in outputs)
    return torch.stack([torch.frombuffer(bytearray(each.pooled), dtype=torch.float32) for each in outputs])


def last_states(model):
    return torch.stack([model(torch.tensor([prompt])).last_hidden_state[0, -1] for prompt in PROMPTS])


def assert_agrees(group, expected):
    """In one batch, and then each alone, when the cache has their prefixes."""
    together = group.pool(PROMPTS)
    alone = [group.pool([prompt])[0] for prompt in PROMPTS]
    torch.testing.assert_close(vectors_of(together), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(vectors_of(alone), expected, atol=1e-4, rtol=1e-4)
    assert alone[-1].num_cached_tokens == 48


def drain(engine):
    outputs = []
    while engine.busy:
        outputs += report.outputs if (report := engine.step()) else []
    return outputs


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    with torch.no_grad():
        return folder, last_states(make_embedder(folder))


@pytest.mark.parametrize("world_size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_an_embedder_gives_the_last_hidden_state(embedder, world_size):
    folder, expected = embedder
    assert "norm.weight" in load_file(folder / "model.safetensors")
    with start_ranks(config_for(folder), world_size) as group:
        assert group.ready.capacity.pooled_size == 96
        assert_agrees(group, expected)


@pytest.mark.parametrize(
    ("flags", "is_tied", "world_size"),
    [
        ({"hf_overrides": VLLM_OVERRIDES}, True, 1),
        ({"task": "score"}, False, 1),
        ({"convert": "classify"}, True, 2),
        pytest.param({"hf_overrides": VLLM_OVERRIDES, "runner": "pooling"}, False, 2, marks=pytest.mark.slow),
    ],
)
def test_the_original_reranker_gives_the_logit_of_yes_less_that_of_no(tmp_path, flags, is_tied, world_size):
    model = make_reranker(tmp_path, is_tied=is_tied)
    logits = torch.stack([model(torch.tensor([prompt])).logits[0, -1] for prompt in PROMPTS])
    with start_ranks(config_for(tmp_path, **flags), world_size) as group:
        assert_agrees(group, logits[:, [YES]] - logits[:, [NO]])


@pytest.mark.parametrize("world_size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_converted_reranker_needs_no_flag(tmp_path, world_size):
    model = make_converted_reranker(tmp_path)
    expected = torch.cat([model(torch.tensor([prompt])).logits for prompt in PROMPTS])
    with start_ranks(config_for(tmp_path), world_size) as group:
        assert_agrees(group, expected)


@pytest.mark.parametrize(
    "variant", ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in ("qwen3.5", "qwen3-moe", "gemma3"))]
)
def test_another_decoder_embeds_when_it_is_converted(tmp_path, variant):
    from transformers import AutoModelForCausalLM

    expected = last_states(AutoModelForCausalLM.from_pretrained(make_checkpoint(tmp_path, variant)).model)
    with start_ranks(config_for(tmp_path, convert="embed")) as group:
        for _ in range(2):
            torch.testing.assert_close(vectors_of(group.pool(PROMPTS)), expected, atol=2e-4, rtol=2e-4)


def test_quantized_weights_give_nearly_the_same_vectors(embedder):
    folder, expected = embedder
    with start_ranks(config_for(folder, quantization="fp8")) as group:
        cosines = torch.cosine_similarity(vectors_of(group.pool(PROMPTS)), expected)
    assert 0.97 < cosines.min() < 0.99999


def test_on_a_card_it_has_no_graphs_or_drafts_and_a_small_cache(embedder):
    folder, expected = embedder
    with closing(start_engine(config_for(folder), device=CardLike())) as engine:
        capacity = engine.capacity
        assert (capacity.graph_buckets, capacity.token_buckets, capacity.speculation) == ((), (), None)
        assert capacity.cache_tokens == 2 * 48 + 4 * 16
        assert not engine.ready.fallbacks
        for plan in warm_up_plans(capacity):
            engine._runner.run(plan)
        for number, prompt in enumerate(PROMPTS):
            engine.submit(Submit(number, prompt, POOLED))
        engine.step()
        engine.abort(0)
        outputs = sorted(drain(engine), key=lambda each: each.id)
        torch.testing.assert_close(vectors_of(outputs), expected[1:], atol=1e-4, rtol=1e-4)
        assert engine.load.num_used_pages == 0


def test_the_canary_is_the_same_alone_and_between_steps_and_disturbs_no_input(embedder):
    folder, expected = embedder
    with closing(start_engine(config_for(folder))) as engine:
        engine.ask_canary(Canary())
        (alone,) = drain(engine)
        engine.submit(Submit(1, LONG, POOLED))
        engine.step()
        engine.ask_canary(Canary())
        between, answer = drain(engine)
    assert alone.id == CANARY_ID
    assert between == alone
    assert vectors_of([alone]).norm() > 1
    torch.testing.assert_close(vectors_of([answer])[0], expected[6], atol=1e-4, rtol=1e-4)


def test_a_bad_input_fails_alone(tmp_path):
    make_embedder(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["embed_tokens.weight"][1] = torch.nan  # no start-up check has this token
    save_file(tensors, tmp_path / "model.safetensors")
    requests = [([5, 1, 6], POOLED), ([*LONG, 5], POOLED), ([5], Sampling(max_tokens=1)), ([5, 6], POOLED)]
    with closing(start_engine(config_for(tmp_path))) as engine:
        for number, request in enumerate(requests):
            engine.submit(Submit(number, *request))
        broken, long, chat, good = sorted(drain(engine), key=lambda each: each.id)
    assert (broken.error_kind, broken.pooled) == ("not_finite", None)
    assert "129 tokens, and 128 fit" in long.error
    assert "generates no text" in chat.error
    assert vectors_of([good]).isfinite().all()


def test_a_reranker_whose_tokenizer_lacks_its_words_is_refused(tmp_path):
    make_reranker(tmp_path)
    overrides = VLLM_OVERRIDES | {"classifier_from_token": ["nein", "ja"]}
    with pytest.raises(ConfigError, match="'nein' and 'ja', and its tokenizer lacks one"):
        start_engine(config_for(tmp_path, hf_overrides=overrides))


def test_weights_that_do_not_fit_are_not_sent_to_a_pipeline(embedder, monkeypatch):
    def too_large(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("xpuray_worker.engine.startup.load_model", too_large)
    with pytest.raises(ConfigError, match="Raise --tensor-parallel-size, or free memory"):
        start_engine(config_for(embedder[0]))
