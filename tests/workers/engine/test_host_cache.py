"""The real engine over real shared memory. The oracle is the same model in an engine that keeps no prefix."""

import os
import signal
import time
from array import array
from contextlib import closing, contextmanager
from functools import cache, partial
from itertools import count

import pytest
from msgspec.structs import replace

from tests.support.adapters import make_adapter
from tests.support.byte_tokenizer import make_tokenizer
from tests.support.graph_ranks import with_graphs
from tests.support.ranks import Group, RankFailedError, one_thread, start_ranks
from tests.support.tiny_models import make_checkpoint, random_prompt
from xpuray.config.settings import parse_settings
from xpuray.hardware.host_segments import hold_segments, new_owner, release_segments
from xpuray.lora.registry import AdapterRegistry
from xpuray.lora.spool import Spool
from xpuray_worker.config import EngineConfig, SpeculativeConfig
from xpuray_worker.engine import copying, rank
from xpuray_worker.engine.loop import start_engine
from xpuray_worker.offloading.segment import Segment, bytes_per_plane
from xpuray_worker.offloading.store import SegmentStore
from xpuray_worker.protocol.channel import ChannelClosedError
from xpuray_worker.protocol.messages import CANARY_ID, Canary, CanaryPassed, Sampling, Submit
from xpuray_worker.scheduling.copies import STATE, Copy
from xpuray_worker.scheduling.host import tier
from xpuray_worker.scheduling.host.prefixes import Prefixes
from xpuray_worker.scheduling.host.saving import Intervals

PAGE, CONTEXT, HISTORY = 8, 256, 150
VARIANTS = {"dense": "qwen3", "window": "mistral", "mixed": "qwen2", "hybrid": "qwen3.5-published"}
VARIANTS |= {name: name for name in ("gemma3", "gemma4-moe", "gpt-oss", "qwen3-next")}
HYBRIDS = "hybrid", "qwen3-next"
LORA = {"enable_lora": True, "max_loras": 1, "max_lora_rank": 8}
SCORED = Sampling(max_tokens=12, logprobs=2, temperature=1.0, seed=3)
HISTORIES = [random_prompt(HISTORY + number, number) for number in range(4)]
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def config_of(tmp_path_factory):
    @cache
    def config_of(kind):
        folder = make_checkpoint(tmp_path_factory.mktemp(kind), VARIANTS[kind])
        make_tokenizer(folder)
        return EngineConfig(
            model=str(folder),
            dtype="float32",
            kernels="reference",
            collective="gloo",
            block_size=PAGE,
            max_model_len=CONTEXT,
            max_num_seqs=2,
            max_num_batched_tokens=32,
            num_gpu_blocks_override=72 if kind in HYBRIDS else 56,
            speculative_config=SpeculativeConfig(method="none"),
        )

    return config_of


@contextmanager
def host_memory(world_size):
    owner = new_owner()
    try:
        held = hold_segments(owner, list(range(world_size)), 128 << 20)
        yield {index: replace(segment, drops_unconfirmed=False) for index, segment in held.items()}
    finally:
        release_segments(owner)


def copy_eagerly(patch=setattr):
    """Whatever the timings of a busy machine say, and every few pages."""
    patch(Prefixes, "is_worth_copying", lambda *_: True)
    patch(copying, "HostMemory", partial(tier.HostMemory, intervals=Intervals(2 * PAGE, 2 * PAGE, 4 * PAGE)))


def in_each_rank(*faults):
    copy_eagerly()
    for fault in faults:
        fault()


def on_the_last_rank(world_size, fault):
    """From its first copy after start-up."""
    submit, serve, own = copying.Copier.submit, rank._serve, []

    def submit_with_fault(copier, order):
        if isinstance(order, Copy) and order.id == 1 and own == [world_size - 1]:
            fault()
        submit(copier, order)

    rank._serve = lambda config, wiring, *rest: (own.append(wiring.rank), serve(config, wiring, *rest))
    copying.Copier.submit = submit_with_fault


def die_in_a_write():
    write, writes = Segment.write, count()

    def half_write(segment, offset, data):
        is_last = next(writes) >= 6
        write(segment, offset, data[: len(data) // 2] if is_last else data)
        if is_last:
            os.kill(os.getpid(), signal.SIGKILL)

    Segment.write = half_write


def damage_one_entry(is_state=False):
    """The last page, or the state, of the first restore, among those that the rank's stage holds."""
    submit = SegmentStore.submit

    def damaging_submit(store, order):
        if isinstance(order, Copy) and not order.is_save:
            SegmentStore.submit = submit
            held = [item for item in order.items if bytes_per_plane(store._layout, item.group)]
            item = [item for item in held if (item.group == STATE) == is_state][-1]
            offset = store._segment.offset(item) + 2
            store._segment._bytes[offset] ^= 0x40
        submit(store, order)

    SegmentStore.submit = damaging_submit


def next_turns(completions):
    return [each.request.prompt + each.token_ids + [5, 6, 7] for each in completions]


def assert_same(completions, expected):
    for found, wanted in zip(completions, expected, strict=True):
        assert found.token_ids == wanted.token_ids
        for own, other in zip(found.logprobs, wanted.logprobs, strict=True):
            assert [own.chosen, *own.top_values] == pytest.approx([other.chosen, *other.top_values], abs=1e-3)


def wait_for_saves(group):
    deadline = time.monotonic() + 60
    while group.load.num_used_pages:
        assert time.monotonic() < deadline
        for report in group._poll():
            group.load = report.load


def pass_canary(group):
    group._submit(Canary())
    while not any(output.id == CANARY_ID for report in group._poll() for output in report.outputs):
        pass
    group._submit(CanaryPassed())


@contextmanager
def in_this_process(config):
    with one_thread(), host_memory(1) as segments, closing(start_engine(config, segment=segments[0])) as engine:
        yield engine, Group(engine.ready, engine.submit, lambda: filter(None, [engine.step()]), Spool())


def test_an_engine_in_this_process_keeps_host_memory_over_a_reset_and_gives_it_up_if_a_copy_is_stuck(
    config_of, monkeypatch, caplog
):
    config = config_of("hybrid")
    copy_eagerly(monkeypatch.setattr)
    with in_this_process(config) as (engine, group):
        expected = group.generate(HISTORIES[:1], SCORED)
        wait_for_saves(group)
        engine.reset()
        engine.submit(Submit(100, HISTORIES[0], SCORED))
        engine.step()
        assert engine.is_copying and not engine.load.num_running
        engine.reset()
        restored = group.generate(HISTORIES[:1], SCORED)
        assert restored[0].num_cached_tokens == engine.load.host.num_restored_tokens >= HISTORY - 2 * PAGE

        engine.reset()
        monkeypatch.setattr(SegmentStore, "poll", lambda _: [])
        monkeypatch.setattr(tier, "DEADLINE_S", 0.05)
        computed = group.generate(HISTORIES[:1], SCORED)
        assert not computed[0].num_cached_tokens and not engine.is_copying
        assert engine.load.host.off_reason in caplog.text
    assert_same(restored + computed, expected * 2)


@slow
@pytest.mark.parametrize(("kind", "world_size"), [("dense", 1), ("hybrid", 2), ("gemma3", 1)])
def test_a_model_that_embeds_restores_what_an_earlier_group_saved(config_of, kind, world_size):
    config = config_of(kind).replace(convert="embed", kv_offloading_size=0.125)
    with start_ranks(config.replace(enable_prefix_caching=False)) as group:
        expected = group.pool(HISTORIES)
    with host_memory(world_size) as segments:
        with start_ranks(config, world_size, in_each_rank, segments) as group:
            for history in HISTORIES:
                group.pool([history])
                wait_for_saves(group)
            pass_canary(group)
        with start_ranks(config, world_size, in_each_rank, segments) as group:
            restored = group.pool(HISTORIES)
    for found, wanted in zip(restored, expected, strict=True):
        assert found.num_cached_tokens >= HISTORY - 2 * PAGE
        assert list(array("f", found.pooled)) == pytest.approx(list(array("f", wanted.pooled)), abs=1e-3)


@slow
def test_with_no_help_a_history_that_left_the_device_comes_back(config_of):
    config = config_of("hybrid").replace(max_model_len=512, block_size=32, num_gpu_blocks_override=17)
    histories = [random_prompt(450, number) for number in range(3)]
    with in_this_process(config) as (_, group):
        first = [group.generate([history], SCORED)[0] for history in histories]
        again = group.generate(histories[:1], SCORED)
    assert again[0].num_cached_tokens >= 400 and group.load.host.num_restored_tokens
    assert_same(again, first[:1])


@slow
@pytest.mark.parametrize(
    ("kind", "world_size", "stages"),
    [
        *((kind, size, 1) for kind in ("dense", "hybrid") for size in (1, 2, 3)),
        *(("window", 3, 1), ("window", 1, 1), ("mixed", 2, 1)),
        *(("hybrid", 2, 2), ("hybrid", 3, 3), ("hybrid", 4, 2), ("mixed", 3, 3)),
        *(("gemma3", 1, 1), ("gemma4-moe", 2, 1), ("gpt-oss", 1, 1)),
        *(("qwen3-next", 2, 1), ("qwen3-next", 2, 2)),
    ],
)
def test_after_eviction_a_new_group_a_kill_in_mid_copy_and_damage_all_is_as_if_computed(
    config_of, tmp_path, kind, world_size, stages
):
    plain = config_of(kind).replace(**LORA)
    # Their slabs hold more pages, so none need be evicted.
    if kind in ("gemma3", "gpt-oss") or (kind == "mixed" and stages > 1):
        plain = plain.replace(num_gpu_blocks_override=42)
    drafter = {"method": "mtp"} if kind == "hybrid" else {"method": "draft_model", "model": plain.model}
    config = plain.replace(
        speculative_config=SpeculativeConfig(num_speculative_tokens=2, **drafter), pipeline_parallel_size=stages
    )
    targets = {"target_modules": ["in_proj_qkvz", "in_proj_ba", "k_proj"]} if kind == "qwen3-next" else {}
    modules = {"a": make_adapter(tmp_path / "a", plain.model, 0, **targets)}
    settings = parse_settings({"model": plain.model, **LORA, "lora_modules": modules})

    def generate(group, prompts):
        """In pairs, of which the first has the adapter. The device holds one pair, and none is a backlog."""
        registry = AdapterRegistry(settings, group.spool)
        samplings, completions = [replace(SCORED, adapter=registry.find("a").adapter.digest), SCORED], []
        for first in range(0, len(prompts), 2):
            completions += group.generate(pair := prompts[first : first + 2], samplings[: len(pair)])
            wait_for_saves(group)
        return completions

    long, fresh = replace(SCORED, max_tokens=60), random_prompt(HISTORY, 9)
    with start_ranks(plain.replace(enable_prefix_caching=False)) as group:
        turns = [generate(group, HISTORIES)]
        for _ in range(2):
            turns.append(generate(group, next_turns(turns[-1])))
        (stream,) = group.generate([fresh], long)

    def start(*faults, **changes):
        last = [partial(on_the_last_rank, world_size, fault) for fault in faults]
        own = {index: replace(segment, **changes) for index, segment in segments.items()}
        return start_ranks(config, world_size, partial(with_graphs, partial(in_each_rank, *last)), own)

    def assert_restored(completions, expected):
        assert_same(completions, expected)
        computed = [len(each.request.prompt) - each.num_cached_tokens for each in completions]
        assert max(computed) <= 4 * PAGE, computed

    with host_memory(world_size) as segments:
        with start() as group:
            assert not group.ready.fallbacks
            assert_same(generate(group, HISTORIES), turns[0])
            assert_restored(generate(group, next_turns(turns[0])), turns[1])
            assert group.load.drafts.num_drafts and (group.load.host.num_restored_tokens or kind == "window")

        with start(die_in_a_write) as group, pytest.raises((RankFailedError, ChannelClosedError)):
            group.generate([fresh], long)
            wait_for_saves(group)

        with start(partial(damage_one_entry, kind in HYBRIDS and (world_size == 2 or stages == 3))) as group:
            assert_same(generate(group, next_turns(turns[1])[:1]), turns[2][:1])
            assert group.load.host.num_damaged_entries == 1
            assert_restored(generate(group, next_turns(turns[1])), turns[2])
            (resumed,) = group.generate([fresh], long)
            assert_same([resumed], [stream])
            assert resumed.num_cached_tokens and group.load.host.num_damaged_entries == 1


@slow
def test_a_group_in_doubt_keeps_only_what_came_before_a_good_canary(config_of):
    config = config_of("hybrid")
    with host_memory(2) as segments:
        with start_ranks(config, 2, in_each_rank, segments) as group:
            expected = group.generate(HISTORIES[:1], SCORED)
            wait_for_saves(group)
            pass_canary(group)
            expected += group.generate(HISTORIES[1:2], SCORED)
            wait_for_saves(group)
        doubted = {index: replace(segment, drops_unconfirmed=True) for index, segment in segments.items()}
        with start_ranks(config, 2, in_each_rank, doubted) as group:
            trusted, dropped = group.generate(HISTORIES[:2], SCORED)
    assert trusted.num_cached_tokens >= HISTORY - 2 * PAGE and not dropped.num_cached_tokens
    assert_same([trusted, dropped], expected)
