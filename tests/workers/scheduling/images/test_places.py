import pytest
from msgspec.structs import replace

from tests.support.hash_model import expected_output
from tests.support.scheduler_bench import Bench, capacity_of
from xpuray_worker.protocol.messages import ImageSpan, Sampling, Submit
from xpuray_worker.scheduling.work import work_of

CAPACITY = replace(capacity_of(), max_image_tokens=12)


def request(number, *spans, length=40):
    return Submit(number, [1] * length, Sampling(max_tokens=20, images=spans))


def image(start, digest=b"a"):
    return ImageSpan(digest, start, 12, (3, 4))


@pytest.mark.parametrize("start", [2, 25])
def test_others_go_on_while_a_sequence_waits_for_its_image(start):
    bench, waiting = Bench(CAPACITY), request(0, image(start))
    bench.has_arrived = lambda: False
    bench.scheduler.submit(waiting)
    bench.scheduler.submit(Submit(1, [2] * 30, Sampling(max_tokens=20)))
    for _ in range(40):
        bench.step()
    assert (len(bench.tokens(0)), len(bench.tokens(1)), len(bench.fetches)) == (0, 20, 1)
    bench.has_arrived = lambda: True
    bench.finish()
    assert bench.tokens(0) == expected_output(waiting.prompt, waiting.sampling)[0]


def test_a_conversation_with_more_images_than_are_held_fetches_and_encodes_each_once():
    bench, spans = Bench(CAPACITY), [image(20 * turn + 1, bytes([turn])) for turn in range(10)]
    for turn in range(1, 11):
        bench.scheduler.submit(request(turn, *spans[:turn], length=20 * turn))
        bench.finish()
    assert len(bench.fetches) == 10 and sum(work_of(plan).image_tokens for plan in bench.plans) == 120


@pytest.mark.parametrize(
    ("spans", "cause"),
    [
        ([ImageSpan(b"a", 0, 16, (4, 4))], "takes 12"),
        ([ImageSpan(b"a", 0, 12, (2, 2))], "do not match"),
        ([image(0), image(11)], "do not match"),
        ([image(28)], "ends inside an image"),
    ],
)
def test_images_that_could_not_be_computed_are_refused(spans, cause):
    bench = Bench(CAPACITY)
    bench.scheduler.submit(request(0, *spans))
    bench.finish()
    assert cause in bench.outputs[0][0].error and not bench.fetches
