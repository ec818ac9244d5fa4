"""Prompts with images through the whole engine, against transformers."""

import shutil
from contextlib import closing
from functools import cache, partial

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save, save_file

from tests.support.devices import CardLike
from tests.support.graph_ranks import with_graphs
from tests.support.image_requests import Illustrated, text
from tests.support.ranks import Answers, Group, one_thread, start_ranks
from tests.support.tiny_drafters import make_drafter
from tests.support.tiny_vision import IMAGE_TOKEN, UNIFIED, make_vision_checkpoint, random_image
from tests.workers.engine.test_host_cache import copy_eagerly, host_memory
from xpuray_kernels.backends.reference.backend import ReferenceBackend
from xpuray_kernels.ops.interface import require_plain_attention
from xpuray_worker.config import EngineConfig, SpeculativeConfig
from xpuray_worker.engine.loop import start_engine
from xpuray_worker.layers.vision.qwen3_5 import QwenEncoder
from xpuray_worker.protocol.messages import FetchImage, ImageData, Sampling, Submit, Work
from xpuray_worker.scheduling.images import places

TOLERANCE = 1e-3
PAGE, STEP_TOKENS, CONTEXT = 8, 24, 256  # a step is shorter than most of the images
KINDS = ["qwen3.5", "gemma4", pytest.param(UNIFIED, marks=pytest.mark.slow)]
GREEDY = Sampling(max_tokens=6, logprobs=3, logit_bias=((IMAGE_TOKEN, -100.0),))  # transformers would want its pixels
WIDE, ALIKE, TALL = random_image(40, 56), random_image(40, 56, 1), random_image(64, 24, 2)
ONE, SEVERAL = [text(19), WIDE, text(21, 1)], [TALL, text(3, 2), ALIKE, text(9, 3)]
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def subjects(tmp_path_factory):
    @cache
    def subject(kind):
        folder = tmp_path_factory.mktemp(kind)
        return Illustrated(kind, folder, make_vision_checkpoint(folder, kind))

    with one_thread():
        yield subject


def config_for(folder, **settings):
    limits = {"block_size": PAGE, "max_model_len": CONTEXT, "max_num_seqs": 3, "max_num_batched_tokens": STEP_TOKENS}
    usual = {"dtype": "float32", "kernels": "reference", "collective": "gloo", "num_gpu_blocks_override": 100}
    plain = {"speculative_config": SpeculativeConfig(method="none"), "mm_processor_kwargs": {"max_soft_tokens": 70}}
    return EngineConfig(model=str(folder), **(limits | usual | plain | settings))


def group_of(engine):
    spool = Answers()

    def poll():
        while fetch := engine.next_fetch():
            engine.receive(spool.answer(fetch))
        return filter(None, [engine.step()])

    return Group(engine.ready, engine.submit, poll, spool)


def converse(subject, group, tolerance=TOLERANCE):
    """One image, several and none, side by side. Then the next turn, another image in its place, and a resume."""
    assert group.ready.images_off_reason is None
    first = subject.generate(group, [ONE, SEVERAL, [text(30, 4)]], GREEDY)
    [turn] = subject.generate(group, [[*ONE, first[0].token_ids, text(5, 5)]], GREEDY)
    [other] = subject.generate(group, [[ONE[0], ALIKE, ONE[2]]], GREEDY)
    [resumed] = subject.generate(group, [SEVERAL], replace(GREEDY, cache_salt=b"cold"), first[1].token_ids[:2])
    [scored] = subject.generate(group, [ONE], replace(GREEDY, prompt_logprobs=1))
    assert turn.num_cached_tokens >= turn.request.sampling.images[0].end
    assert other.num_cached_tokens <= other.request.sampling.images[0].start
    assert len(group.spool.fetched_images) == 3
    print(f"worst logprob error: {(error := subject.worst_error([*first, turn, other, resumed, scored])):.1e}")
    assert error < tolerance


@pytest.mark.parametrize("kind", KINDS)
def test_images_give_the_logprobs_of_transformers_with_graphs_for_what_follows_them(subjects, kind):
    subject, device = subjects(kind), CardLike()
    config = config_for(subject.folder, max_num_batched_tokens=32, max_num_seqs=2)
    with closing(start_engine(config, device=device)) as engine:
        assert engine.ready.fallbacks == [] and engine.capacity.token_buckets
        converse(subject, group := group_of(engine))
        before = device.replays
        [turn] = subject.generate(group, [[*ONE, text(4, 6)]], replace(GREEDY, max_tokens=1))
        assert device.replays > before and subject.worst_error([turn]) < TOLERANCE


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("ranks", "stages"), [slow(1, 1), slow(2, 1), slow(3, 1), slow(2, 2), slow(3, 3), slow(4, 2)])
def test_images_give_the_logprobs_of_transformers_on_several_ranks(subjects, kind, ranks, stages):
    subject = subjects(kind)
    config = config_for(subject.folder, pipeline_parallel_size=stages, max_num_batched_tokens=32 if ranks == 2 else 9)
    with start_ranks(config, ranks, with_graphs if ranks == 2 else None) as group:
        converse(subject, group)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_images_in_bfloat16_stay_near_transformers(subjects, kind):
    with start_ranks(config_for(subjects(kind).folder, dtype="bfloat16")) as group:
        converse(subjects(kind), group, tolerance=0.3)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("kind", KINDS)
def test_images_give_the_logprobs_of_transformers_with_triton_and_real_graphs(subjects, kind):
    subject, device = subjects(kind), torch.accelerator.current_accelerator().type
    settings = {"block_size": 16, "max_num_seqs": 2, "max_num_batched_tokens": 32}
    with start_ranks(config_for(subject.folder, device=device, kernels="triton", **settings)) as group:
        assert group.ready.capacity.token_buckets, group.ready.fallbacks
        converse(subject, group)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_warm_up_of_a_card_leaves_nothing_behind_that_changes_an_answer(subjects, kind):
    class Compiling(CardLike):
        kind = "cuda"

    subject = subjects(kind)
    config = config_for(subject.folder, block_size=16, max_num_seqs=2, max_num_batched_tokens=32)
    with closing(start_engine(config, device=Compiling())) as engine:
        converse(subject, group_of(engine))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_sequences_with_images_come_through_a_preemption(subjects, kind):
    subject = subjects(kind)
    config = config_for(subject.folder, max_model_len=400, num_gpu_blocks_override=50, max_num_seqs=4)
    conversations = [[text(1, seed), image, text(2)] for seed, image in enumerate((WIDE, TALL, ALIKE, WIDE))]
    with start_ranks(config) as group:
        completions = subject.generate(group, conversations, replace(GREEDY, max_tokens=320, logprobs=1))
        assert group.load.num_preemptions and len(group.spool.fetched_images) == 3
    assert subject.worst_error(completions) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("method", ["ngram", "draft_model", "eagle3", "dflash"])
def test_drafts_after_an_image_change_nothing(subjects, tmp_path, kind, method):
    subject = subjects(kind)
    own = {"ngram": {"method": method, "prompt_lookup_min": 1}, "draft_model": {"model": str(subject.folder)}}
    asked = SpeculativeConfig(
        num_speculative_tokens=3, **own.get(method) or {"model": str(make_drafter(tmp_path, method))}
    )
    config = config_for(subject.folder, speculative_config=asked, max_num_batched_tokens=32)
    with closing(start_engine(config, device=CardLike())) as engine:
        assert engine.ready.fallbacks == []
        converse(subject, group := group_of(engine))
        few = replace(GREEDY, max_tokens=30, logit_bias=((3, 30.0), (260, 30.0)))
        assert subject.worst_error(subject.generate(group, [ONE, SEVERAL], few)) < TOLERANCE
        assert group.load.drafts.num_drafts


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_new_group_takes_an_image_s_pages_from_host_memory_and_never_another_image_s(subjects, kind):
    subject, parts = subjects(kind), [*ONE, text(40, 7)]
    with host_memory(1) as segments:
        with start_ranks(config_for(subject.folder), 1, copy_eagerly, segments) as group:
            subject.generate(group, [parts], GREEDY)
            subject.generate(group, [[text(150, 8)]], GREEDY)  # the copies end meanwhile
        with start_ranks(config_for(subject.folder), 1, copy_eagerly, segments) as group:
            [again] = subject.generate(group, [parts], GREEDY)
            assert group.load.host.num_restored_tokens and not group.spool.fetched_images
            [other] = subject.generate(group, [[parts[0], ALIKE, *parts[2:]]], GREEDY)
    assert other.num_cached_tokens <= other.request.sampling.images[0].start
    assert subject.worst_error([again, other]) < TOLERANCE


def test_an_image_that_cannot_be_had_fails_its_request_alone_and_a_good_one_is_encoded_once(subjects, monkeypatch):
    subject = subjects("qwen3.5")
    monkeypatch.setattr(places, "DEADLINE_S", 0.2)
    images = [random_image(40, 56, seed) for seed in range(5)]
    requests = [subject.request([image, text(3)], GREEDY) for image in (*images, images[-1])]
    digests = [sampling.images[0].digest for _, sampling in requests]
    too_small = save({"pixel_values": torch.zeros(3, 96, dtype=torch.uint8)})
    answers = dict(zip(digests, [b"", b"not safetensors", too_small, None, subject.data[digests[4]]], strict=False))
    with closing(start_engine(config_for(subject.folder, enable_prefix_caching=False))) as engine:
        for number, request in enumerate(requests):
            engine.submit(Submit(number, *request))
        reports = []
        while engine.busy:
            reports += filter(None, [engine.step()])
            while isinstance(fetch := engine.next_fetch(), FetchImage):
                if (data := answers[fetch.digest]) is not None:
                    engine.receive(ImageData(fetch.digest, data))
        engine.receive(ImageData(digests[3], subject.data[digests[3]]))  # too late
    ends = {each.id: each.error_kind or each.finish_reason for report in reports for each in report.outputs}
    assert ends == dict(enumerate(["unavailable"] * 4 + ["length"] * 2))
    assert sum(Work(*report.timing.work).image_tokens for report in reports if report.timing) == 35


@pytest.mark.slow
def test_attention_that_cannot_see_an_image_whole_leaves_the_tower_out(subjects, monkeypatch):
    attend = ReferenceBackend.attend

    def plain(backend, query, cache, batch, *rest):
        require_plain_attention(batch, None, None)
        return attend(backend, query, cache, batch, *rest)

    monkeypatch.setattr(ReferenceBackend, "attend", plain)
    with start_ranks(config_for(subjects("gemma4").folder)) as group:
        assert not group.ready.capacity.max_image_tokens and "--kernels triton" in group.ready.images_off_reason


def drop_the_tower(folder, _):
    weights = load_file(path := folder / "model.safetensors")
    save_file({name: each for name, each in weights.items() if "visual" not in name}, path)


def run_out_of_memory(_, monkeypatch):
    encode = QwenEncoder.encode

    def encode_small_ones(encoder, tensors, grid):
        if grid != (1, 1):
            raise torch.OutOfMemoryError("out of memory")
        return encode(encoder, tensors, grid)

    monkeypatch.setattr(QwenEncoder, "encode", encode_small_ones)


@pytest.mark.parametrize(
    ("spoil", "settings", "cause"),
    [
        (drop_the_tower, {}, "has no tensor visual."),
        slow(run_out_of_memory, {}, "ran out of memory"),
        slow(drop_the_tower, {"language_model_only": True}, None),
        slow(drop_the_tower, {"limit_mm_per_prompt": {"image": 0}}, None),
    ],
)
def test_without_its_tower_a_model_still_serves_text(subjects, tmp_path, monkeypatch, spoil, settings, cause):
    subject = subjects("qwen3.5")
    spoil(folder := shutil.copytree(subject.folder, tmp_path / "model"), monkeypatch)
    with start_ranks(config_for(folder, **settings)) as group:
        ready = group.ready
        assert (ready.capacity.max_image_tokens, ready.capacity.max_model_len) == (0, CONTEXT)
        assert (
            ready.fallbacks == [ready.images_off_reason] and cause in ready.fallbacks[0]
            if cause
            else not ready.fallbacks
        )
        assert subject.worst_error(subject.generate(group, [[text(9)]], GREEDY)) < TOLERANCE
        with pytest.raises(AssertionError, match="no vision tower"):
            subject.generate(group, [ONE], GREEDY)
