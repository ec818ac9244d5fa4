import asyncio

import pytest

from tests.support.virtual_time import run_in_virtual_time
from xpuray.supervision.streams import MAX_EVENTS_S, Streams
from xpuray_worker.protocol.messages import Output, Pooling, Sampling

STEPS, STEP_S = 100, 0.01


async def read_times(count):
    """When each of so many streams got something, while an engine made a token for each every 10 ms."""
    streams, clock = Streams(), asyncio.get_running_loop().time
    streams.attach(lambda *_: None)

    async def read(stream):
        times_s, tokens = [], []
        while len(tokens) < STEPS:
            tokens += [token for _, output in await stream.read(5) for token in output.token_ids]
            times_s.append(clock())
        assert tokens == list(range(STEPS))
        return times_s

    readers = [asyncio.create_task(read(streams.open([([1], Sampling(max_tokens=STEPS))]))) for _ in range(count)]
    for step in range(STEPS):
        await asyncio.sleep(STEP_S)
        streams.deliver([Output(each, [step], "length" if step == STEPS - 1 else None) for each in range(count)])
    return await asyncio.gather(*readers)


def test_a_few_streams_get_each_token_as_it_comes():
    assert [len(times_s) for times_s in run_in_virtual_time(read_times(16))] == [STEPS] * 16


def test_many_streams_get_merged_events_but_their_first_and_last_tokens_at_once():
    all_times_s = run_in_virtual_time(read_times(200))
    assert sum(map(len, all_times_s)) <= MAX_EVENTS_S * STEPS * STEP_S + 3 * 200
    assert {(times_s[0], times_s[-1]) for times_s in all_times_s} == {(STEP_S, all_times_s[0][-1])}
    assert all_times_s[0][-1] == pytest.approx(STEPS * STEP_S)


def pairs(request):
    return [([1, 2, start], Sampling(max_tokens=1, pooling=Pooling(start, request))) for start in (1, 2)]


def test_pooled_inputs_go_in_one_message_outlast_a_fault_and_count_once():
    async def scene():
        streams, sent = Streams(), []
        streams.attach(lambda *messages: sent.extend(messages))
        stream = streams.open(pairs(1))
        [submit] = sent
        assert [(each.prompt, each.sampling) for each in submit.sequences()] == pairs(1)
        streams.deliver([Output(0, [], "stop", pooled=b"zero")])
        streams.detach()
        streams.attach(lambda *messages: sent.extend(messages))
        assert [(each.prompt, each.sampling) for each in sent[1].sequences()] == pairs(1)[1:]
        streams.deliver([Output(1, [], "stop", pooled=b"late"), Output(sent[1].id, [], "stop", pooled=b"once")])
        assert [(index, output.pooled) for index, output in await stream.read(1)] == [(0, b"zero"), (1, b"once")]
        stream.close()
        traffic = streams.meter.read()
        assert (traffic.prompt_tokens, traffic.generation_tokens, traffic.endings["stop"]) == (6, 0, 2)

    run_in_virtual_time(scene())


def test_a_pooled_input_that_is_convicted_is_refused_in_a_later_request_too():
    async def scene():
        streams = Streams()
        streams.open(pairs(1)[:1])
        for _ in range(2):
            streams.judge(list(streams), "IndexError", had_company=False)
        [(index, output)] = await streams.open(pairs(2)).read(1)
        assert (index, output.error_kind) == (0, "convicted")

    run_in_virtual_time(scene())
