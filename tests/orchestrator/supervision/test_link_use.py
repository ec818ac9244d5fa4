"""Against the owners' figures for a 27B model on two cards: 129 sums of 10,240 bytes a token."""

import pytest
from msgspec.structs import replace

from tests.support.fake_executor import CAPACITY
from xpuray.supervision.link_use import LinkUse
from xpuray_worker.protocol.messages import Link, Ready, Sums, Timing, Work

ABOUT = {"device": "fake", "dtype": "bfloat16", "kernels": {}, "collective": "xccl", "fallbacks": []}
READY = Ready(capacity=CAPACITY, link=Link(42e-6, 10e9), sums=Sums(129, 10_240), **ABOUT)
DECODE, PREFILL = Work(steps=1, decodes=1), Work(steps=1, prefill_tokens=7_600)


def shares(*timings, ready=READY):
    use = LinkUse()
    for timing in timings:
        use.note(ready, timing)
    return use.describe(ready)["link"]["estimated_share"]


def test_decodes_and_prefills_each_have_their_own_share_once_there_has_been_one():
    decode = Timing(1, DECODE, 1 / 54)
    assert shares(decode) == {"decode": pytest.approx(0.30, abs=0.01), "prefill": None}
    assert shares(decode, Timing(2, PREFILL, 3.0)) == pytest.approx({"decode": 0.30, "prefill": 0.33}, abs=0.01)


def test_a_share_never_passes_the_whole_and_follows_recent_steps():
    quick, slow = Timing(1, PREFILL, 0.5), Timing(2, PREFILL, 10.0)
    assert shares(quick)["prefill"] == 1
    assert shares(*[quick] * 1000, *[slow] * 60)["prefill"] == pytest.approx(0.1, abs=0.005)


def test_the_busy_stages_of_a_pipeline_sum_side_by_side():
    ready = replace(READY, capacity=replace(CAPACITY, num_stages=2))
    alone, full = Timing(1, PREFILL, 3.0), Timing(1, PREFILL, 1.5, num_in_flight=3)
    assert shares(alone, ready=ready) == shares(full, ready=ready) == shares(alone)


def test_a_pipeline_without_collectives_shows_its_hand_off_alone():
    ready, use = replace(READY, link=None, handoff=Link(1e-4, 2e9)), LinkUse()
    use.note(ready, Timing(1, DECODE, 0.02))
    assert use.describe(ready) == {"link": None, "handoff": {"latency_s": 1e-4, "bytes_per_s": 2e9}}
