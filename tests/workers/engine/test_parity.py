"""The whole engine against transformers, at several tensor-parallel sizes."""

import shutil
from functools import cache
from typing import NamedTuple

import pytest
import torch
from msgspec.structs import replace

from tests.support.crowding import crowd
from tests.support.oracle import Oracle
from tests.support.ranks import Group, needs_oneccl, one_thread, start_ranks
from tests.support.tiny_models import VARIANTS, edit_config, make_checkpoint, random_prompt
from xpuray_worker.config import EngineConfig
from xpuray_worker.protocol.messages import Sampling

TOLERANCE = 1e-3
STEP_TOKENS = 48
PAGE = 16
SCORED = Sampling(max_tokens=4, logprobs=3, prompt_logprobs=3)
UNSCORED_PROMPT = replace(SCORED, prompt_logprobs=None)
SEEDED = [
    Sampling(max_tokens=8, temperature=1.0, seed=1),
    Sampling(max_tokens=8, temperature=1.0, seed=2),
    Sampling(max_tokens=8, temperature=1.3, seed=3, top_p=0.9, top_k=40, repetition_penalty=1.2),
]
TEXT = (
    "The lighthouse stood on a rock two miles from the shore, and for forty years the same family kept its lamp "
    "alight. Every evening the keeper climbed one hundred and twelve steps, trimmed the wick, wound the clockwork "
    "that turned the lens, and wrote the wind and the weather in a book. In the winter of 1887 a storm broke the "
    "windows of the lantern room, and his daughter held a sail across the gap until morning. Three ships passed "
    "safely that night. When an electric lamp came at last, nobody was needed on the rock any more, and the book "
    "went to a museum in the town, where visitors can still read its last line: calm sea, clear sky, light burning."
)

QUICK = {("small", 1), ("small", 2), ("small", 3), ("small", 4), ("llama-biases-tied", 3), ("qwen3-layer-types", 2)}
QUICK |= {(variant, 1) for variant in VARIANTS}
MANY_REAL_RANKS = {("small", 3), ("small", 4)}
WIDE = {(variant, 2) for variant in VARIANTS} | {("qwen2-yarn", 4), ("qwen3", 5), ("mistral", 6)}
SPARSE_OR_HYBRID = [
    name
    for name in VARIANTS
    if "moe" in name or name.startswith(("mixtral", "qwen3.5", "qwen3-next", "gemma", "gpt-oss"))
]
SPLIT = {(name, size) for name in SPARSE_OR_HYBRID if not name.endswith("published") for size in (2, 3)}
ONLY_SLOW = {
    (name, 1) for name in VARIANTS if name.startswith(("qwen3-next", "gemma", "gpt-oss"))
}  # their own files have a quick test
QUICK -= ONLY_SLOW
SPLIT |= ONLY_SLOW
WIDE |= SPLIT
COLLECTIVES = {("small", 2): "oneccl", ("small", 3): "oneccl", ("small", 4): "gloo", ("qwen3-layer-types", 2): "gloo"}
COLLECTIVES |= {(name, size): "gloo" for name in SPARSE_OR_HYBRID for size in (2, 3)}


@pytest.fixture(scope="module", autouse=True)
def _one_thread():
    with one_thread():
        yield


def cases(pairs, quick=QUICK):
    def case(pair):
        collective = COLLECTIVES.get(pair, "auto")
        marks = [pytest.mark.slow] * (pair not in quick) + [needs_oneccl] * (collective == "oneccl")
        marks += [pytest.mark.own_server] * (pair in MANY_REAL_RANKS)
        return pytest.param(pair, id=f"{pair[0]}-tp{pair[1]}-{collective}", marks=marks)

    return [case(pair) for pair in sorted(pairs)]


def config_for(folder, **settings):
    limits = {"max_model_len": 19 * PAGE, "num_gpu_blocks_override": 20, "block_size": PAGE, "max_num_seqs": 3}
    return EngineConfig(
        **{"model": str(folder), "dtype": "float32", "max_num_batched_tokens": STEP_TOKENS, **limits, **settings}
    )


class Subject(NamedTuple):
    folder: object
    oracle: Oracle
    tokens: list[int]

    def check(self, completions):
        error = self.oracle.worst_error(completions)
        print(f"worst logprob error: {error:.1e}")
        assert error < TOLERANCE


@pytest.fixture(scope="module")
def subjects(request, tmp_path_factory):
    @cache
    def subject(name):
        if name != "small":
            folder = make_checkpoint(tmp_path_factory.mktemp(name), name)
            return Subject(folder, Oracle(folder), random_prompt(280))
        from tokenizers import Tokenizer

        folder = request.getfixturevalue("small_model")
        return Subject(folder, Oracle(folder), Tokenizer.from_file(f"{folder}/tokenizer.json").encode(TEXT).ids)

    return subject


def sample_seeded(ranks, subject):
    return [completion.token_ids for completion in ranks.generate([subject.tokens[:6]] * len(SEEDED), SEEDED)]


@pytest.fixture(scope="module")
def samples_of_one_rank(subjects):
    @cache
    def samples(name):
        with start_ranks(config_for(subjects(name).folder, max_num_seqs=1, max_num_batched_tokens=8)) as ranks:
            return sample_seeded(ranks, subjects(name))

    return samples


class Case(NamedTuple):
    name: str
    ranks: Group
    subject: Subject


@pytest.fixture(scope="module", params=cases(QUICK | WIDE))
def group(request, subjects):
    name, world_size = request.param
    collective = COLLECTIVES.get(request.param, "auto")
    with start_ranks(config_for(subjects(name).folder, collective=collective), world_size) as ranks:
        assert collective in ("auto", ranks.ready.collective)
        yield Case(name, ranks, subjects(name))


def test_prompts_computed_in_one_step_match_transformers(group):
    tokens = group.subject.tokens
    group.subject.check(group.ranks.generate([tokens[:30], tokens[30:31], tokens[40:57]], SCORED))


def test_a_prompt_computed_in_chunks_beside_a_decode_matches_transformers(group):
    tokens = group.subject.tokens
    assert len(tokens) > 2 * group.ranks.ready.capacity.max_num_batched_tokens
    group.subject.check(group.ranks.generate([tokens[5:10], tokens], SCORED))


def test_a_prefix_hit_matches_transformers(group):
    tokens = group.subject.tokens
    shared = tokens[7 : 7 + 2 * PAGE + 3]
    (first,) = group.ranks.generate([shared], UNSCORED_PROMPT)
    later = group.ranks.generate([shared + tokens[:9], shared[: PAGE + 1]], UNSCORED_PROMPT)
    has_states = group.ranks.ready.capacity.num_state_slots > 0  # which are saved some way before a prompt's end
    assert [each.num_cached_tokens for each in (first, *later)] == [0, PAGE if has_states else 2 * PAGE, PAGE]
    group.subject.check([first, *later])


def test_seeded_samples_are_those_of_one_rank_running_one_request_at_a_time(group, samples_of_one_rank):
    samples = sample_seeded(group.ranks, group.subject)
    assert samples == samples_of_one_rank(group.name)
    assert len(set(map(tuple, samples))) == len(SEEDED)


@pytest.mark.parametrize(
    "case", cases(QUICK | SPLIT | {("mistral", 4)}, QUICK - {("small", 2), ("small", 3), ("small", 4)})
)
def test_a_preempted_request_matches_transformers(subjects, case, monkeypatch):
    name, world_size = case
    subject = subjects(name)
    crowd(monkeypatch.setattr)
    sampling = replace(SCORED, max_tokens=60, temperature=0.8, seed=5)
    config = config_for(subject.folder, collective=COLLECTIVES.get(case, "auto"))
    with start_ranks(config, world_size, crowd) as ranks:
        completions = ranks.generate([subject.tokens[:25], subject.tokens[25:48]], sampling)
    assert ranks.load.num_preemptions > 0
    assert [len(each.token_ids) for each in completions] == [sampling.max_tokens] * 2
    subject.check(completions)


@pytest.mark.parametrize(("dtype", "mean_limit", "limit"), [("float16", 0.02, 0.15), ("bfloat16", 0.12, 1.0)])
@pytest.mark.parametrize("case", cases({("small", 1), ("qwen2", 1), ("qwen3", 1), ("qwen2", 2)}))
def test_sixteen_bit_logprobs_stay_close_to_float32(subjects, case, dtype, mean_limit, limit):
    name, world_size = case
    subject = subjects(name)
    with start_ranks(config_for(subject.folder, dtype=dtype, max_num_batched_tokens=16), world_size) as ranks:
        assert ranks.ready.dtype == dtype
        (completion,) = ranks.generate([subject.tokens[:40]], SCORED)
    errors = subject.oracle.errors(completion)
    print(f"logprob error: mean {errors.mean():.1e}, worst {errors.max():.1e}")
    assert errors.mean() < mean_limit
    assert errors.max() < limit


def test_dummy_weights_are_one_model_at_every_size(subjects):
    subject = subjects("llama-biases-tied")
    results = []
    for world_size in (1, 2):
        with start_ranks(config_for(subject.folder, load_format="dummy"), world_size) as ranks:
            results += ranks.generate([subject.tokens[:60]], SCORED)
    alone, split = ([each.chosen for each in result.prompt_logprobs + result.logprobs] for result in results)
    assert results[0].token_ids == results[1].token_ids
    torch.testing.assert_close(split, alone, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("llama", {"rms_norm_eps": 1e-6}),
        ("llama-biases-tied", {"attention_bias": False}),
        ("llama-biases-tied", {"mlp_bias": False}),
        ("llama-llama3", {"rope_parameters": {"rope_theta": 500.0}}),
        ("llama-linear", {"rope_parameters": None}),
        ("llama-yarn", {"rope_parameters": VARIANTS["llama-yarn"]["rope_parameters"] | {"attention_factor": 1.0}}),
        ("mistral", {"sliding_window": 22}),
        ("qwen2", {"layer_types": None, "max_window_layers": 2}),
        ("qwen3", {"architectures": ["LlamaForCausalLM"]}),
    ],
)
def test_the_tiny_checkpoints_would_show_a_small_mistake(subjects, tmp_path, name, mistake):
    subject = subjects(name)
    folder = shutil.copytree(subject.folder, tmp_path / "mistaken")
    edit_config(folder, **mistake)
    with start_ranks(config_for(folder)) as ranks:
        assert subject.oracle.worst_error(ranks.generate([subject.tokens], SCORED)) > 20 * TOLERANCE
