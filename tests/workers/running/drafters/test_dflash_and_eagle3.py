"""DFlash and EAGLE-3 in the engine, on a hybrid target.

A random drafter is never right. So a spy notes what it drafted, and from which logits, and then replaces the first
few drafts with the true tokens.
"""

import pickle
from functools import partial
from itertools import pairwise

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from tests.support.devices import CardLike
from tests.support.ranks import one_thread, start_ranks
from tests.support.tiny_drafters import VARIANTS, DrafterOracle, make_drafter
from tests.support.tiny_models import edit_config, make_checkpoint, random_prompt
from xpuray_kernels.backends.reference.sampling import sample
from xpuray_kernels.ops.interface import SamplingInputs
from xpuray_worker.config import EngineConfig, SpeculativeConfig
from xpuray_worker.device import Device
from xpuray_worker.protocol.messages import Sampling
from xpuray_worker.running.drafters.dflash import DFlashDrafter
from xpuray_worker.running.drafters.eagle3 import Eagle3Drafter
from xpuray_worker.running.sampler import Sampler

DRAFTS = 3
GREEDY = Sampling(max_tokens=14, logprobs=2)
SAMPLINGS = [GREEDY, replace(GREEDY, temperature=0.9, top_p=0.95, seed=7), GREEDY]
PROMPTS = [random_prompt(length, length) for length in (70, 29, 2)]
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp("target"), "qwen3.5")
    sizes = {"block_size": 16, "max_num_seqs": 4, "max_model_len": 160, "max_num_batched_tokens": 32}
    return EngineConfig(model=str(folder), dtype="float32", **sizes)


@pytest.fixture(scope="module")
def target(config):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(config.model)


@pytest.fixture(scope="module")
def plain(config):
    with start_ranks(config.replace(speculative_config=SpeculativeConfig(method="none"))) as group:
        return converse(group)


def converse(group):
    """Three chunked prompts together, and then a second turn of the first."""
    first = group.generate(PROMPTS, SAMPLINGS)
    return first + group.generate([PROMPTS[0] + first[0].token_ids + random_prompt(5)], GREEDY)


def with_drafter(config, folder, **asked):
    asked = {"model": str(folder), "num_speculative_tokens": DRAFTS} | asked
    return config.replace(speculative_config=SpeculativeConfig(**asked))


def spy(texts, folder, put=setattr):
    picks, pick = [], Sampler.pick_draft

    def noting_pick(self, logits, inputs):
        picks.append((self.span.start, logits.clone()))
        return pick(self, logits, inputs)

    def noting(draft):
        def noting_draft(self, step, count, caches):
            picks.clear()
            draft(self, step, count, caches)
            logits = torch.cat([each for _, each in picks]).unflatten(0, (count, -1))
            for index, (row, start) in enumerate(zip(step.rows.tolist(), step.starts.tolist(), strict=True)):
                tokens = step.input_batch.tokens[row]
                known, drafts = tokens[: start + 1].tolist(), tokens[start + 1 :][:count]
                matching = [n for n, text in enumerate(texts) if start and text[: start + 1] == known]
                if matching:
                    with (folder / f"shard-{picks[0][0]:04}").open("ab") as file:
                        pickle.dump((matching[0], start, drafts.tolist(), logits[:, index].numpy()), file)
                    true = texts[matching[0]][start + 1 :][: start % (count + 1)]
                    drafts[: len(true)] = torch.tensor(true, dtype=torch.int32)

        return noting_draft

    put(Sampler, "pick_draft", noting_pick)
    for drafter in (DFlashDrafter, Eagle3Drafter):
        put(drafter, "draft", noting(drafter.draft))


def read_notes(folder):
    """Each is a text's index, a position, the drafts after it, and their logits."""

    def read(path):
        with path.open("rb") as file:
            while file.peek(1):
                yield pickle.load(file)

    for shards in zip(*map(read, sorted(folder.glob("shard-*"))), strict=True):
        assert all(shard[:3] == shards[0][:3] for shard in shards), "the ranks drafted different tokens"
        yield *shards[0][:3], torch.cat([torch.from_numpy(shard[3]) for shard in shards], dim=1)


def target_picks(logits, sampling, first_position):
    fields = (sampling.temperature, sampling.top_p, sampling.top_k, sampling.min_p, sampling.seed)
    columns = (torch.tensor([value] * len(logits)) for value in fields)
    return sample(logits, SamplingInputs(*columns, first_position + torch.arange(len(logits)))).tolist()


def assert_same(completions, plain):
    for actual, expected in zip(completions, plain, strict=True):
        assert actual.token_ids == expected.token_ids
        for ours, theirs in zip(actual.logprobs, expected.logprobs, strict=True):
            assert ours.chosen == pytest.approx(theirs.chosen, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "has_graphs", "world_size"),
    [
        ("dflash", False, 1),
        ("dflash2", True, 1),
        ("eagle3", False, 1),
        *(slow(name, False, 1) for name in VARIANTS if name not in ("dflash", "eagle3")),
        *(slow(name, True, 1) for name in ("dflash", "eagle3")),
        *(slow(name, False, size) for name in ("dflash", "dflash2", "eagle3") for size in (2, 3)),
    ],
)
def test_drafts_match_a_dense_oracle_and_change_no_token(
    config, target, plain, tmp_path, monkeypatch, name, has_graphs, world_size
):
    texts, device = [each.request.prompt + each.token_ids for each in plain], CardLike()
    spy(texts, tmp_path, monkeypatch.setattr)
    if has_graphs:
        monkeypatch.setattr("xpuray_worker.engine.loop.open_device", lambda *_: device)
    drafting = with_drafter(config, make_drafter(tmp_path, name))
    with start_ranks(drafting, world_size, partial(spy, texts, tmp_path)) as group:
        assert group.ready.capacity.speculation.drafter == name[:6], group.ready.fallbacks
        assert bool(group.ready.capacity.graph_buckets) == has_graphs, group.ready.fallbacks
        completions = converse(group)
    assert_same(completions, plain)
    assert completions[-1].num_cached_tokens >= 64

    oracle, starts = DrafterOracle(tmp_path, name, target), [[] for _ in texts]
    with one_thread():
        features = [oracle.features(text) for text in texts]
        for index, start, drafts, logits in read_notes(tmp_path):
            expected = oracle.logits(features[index], texts[index][: start + 1], drafts)
            torch.testing.assert_close(logits, expected, atol=3e-3, rtol=1e-3)
            assert drafts == target_picks(expected, plain[index].request.sampling, start + 1)
            starts[index].append(start)
    advances = {after - before for each in starts for before, after in pairwise(each)}
    assert all(starts) and len(advances & {1, 2, 3, 4}) >= 3, starts


@pytest.mark.slow
@pytest.mark.parametrize("drafts", [1, 15, None])
def test_a_block_may_be_wider_than_any_step_and_a_reply_may_fill_the_context(config, tmp_path, drafts):
    narrow = config.replace(max_num_seqs=1, max_model_len=80)
    replies = []
    for each in (narrow, with_drafter(narrow, make_drafter(tmp_path, "dflash"), num_speculative_tokens=drafts)):
        with start_ranks(each) as group:
            replies.append(group.generate(PROMPTS[1:2], replace(GREEDY, max_tokens=51)))
    assert group.ready.capacity.speculation.drafter == "dflash", group.ready.fallbacks
    assert_same(*replies)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dflash2", "eagle3"])
@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_a_drafter_can_be_quantized_as_it_loads(config, plain, tmp_path, name, load_format):
    asked = {"quantization": "sym_int4", "draft_lm_head_quantization": "int4"}
    drafting = with_drafter(config, make_drafter(tmp_path, name), **asked)
    with start_ranks(drafting.replace(load_format=load_format)) as group:
        assert group.ready.capacity.speculation.drafter == name[:6], group.ready.fallbacks
        completions = converse(group)
    if load_format == "auto":
        assert_same(completions, plain)


@pytest.mark.slow
def test_a_dflash_that_would_overflow_float16_runs_in_bfloat16_or_is_refused(config, tmp_path, monkeypatch):
    weights = load_file(make_drafter(tmp_path, "dflash2") / "model.safetensors")
    weights["layers.0.mlp.down_proj.weight"] *= 1e5
    save_file(weights, tmp_path / "model.safetensors")
    edit_config(tmp_path, dtype="bfloat16")
    drafting, texts = with_drafter(config.replace(dtype="float16"), tmp_path), []
    spy(texts, tmp_path, monkeypatch.setattr)
    with start_ranks(drafting) as group:
        (first,) = group.generate(PROMPTS[2:], GREEDY)
        texts.append(PROMPTS[2] + first.token_ids)
        group.generate(PROMPTS[2:], GREEDY)
    peaks = [logits.amax(dim=1) for *_, logits in read_notes(tmp_path)]
    assert torch.cat(peaks).isfinite().all()
    monkeypatch.setattr(Device, "has_bfloat16", False)
    with start_ranks(drafting) as group:
        assert any("needs bfloat16" in each for each in group.ready.fallbacks)


def test_a_table_of_tokens_that_the_model_lacks_is_refused(config, tmp_path):
    weights = load_file(make_drafter(tmp_path, "eagle3") / "model.safetensors")
    save_file(weights | {"d2t": weights["d2t"] + 100}, tmp_path / "model.safetensors")
    with start_ranks(with_drafter(config, tmp_path)) as group:
        assert any("names tokens that the model lacks" in each for each in group.ready.fallbacks)
