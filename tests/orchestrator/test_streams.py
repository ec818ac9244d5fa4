import asyncio

from xpuray.streams import Streams
from xpuray_worker.protocol import Abort, Output, Sampling

SEQUENCE = ([1], Sampling(max_tokens=4))


def test_a_reader_gets_its_own_sequences_by_their_index_in_its_request():
    async def scenario():
        streams = Streams(lambda *_: None)
        first, second = streams.open([SEQUENCE]), streams.open([SEQUENCE] * 2)
        asyncio.get_running_loop().call_soon(streams.deliver, [Output(2, [7], "stop"), Output(1, [8])])
        assert await second.read(60) == [(1, Output(2, [7], "stop")), (0, Output(1, [8]))]
        assert await first.read(0.01) == []
        assert len(streams) == 2

    asyncio.run(scenario())


def test_only_what_is_still_open_is_aborted_and_nothing_is_read_after_it():
    sent = []
    streams = Streams(lambda *messages: sent.extend(messages))
    stream = streams.open([SEQUENCE] * 3)
    streams.deliver([Output(0, [7], "length"), Output(1, [7])])
    stream.cancel(1)
    streams.deliver([Output(1, [8])])
    assert [index for index, _ in asyncio.run(stream.read(0))] == [0]
    stream.close()
    stream.close()
    assert sent[3:] == [Abort(1), Abort(2)]
    assert len(streams) == 0
