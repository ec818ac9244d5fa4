"""For the `prepare` of `start_ranks`: ranks that replay graphs with gloo's sums in them, as cards do with xccl's."""

from tests.support.devices import CardLike
from xpuray_worker.engine import rank, startup
from xpuray_worker.running.decoding import Decoder


def with_graphs(prepare=lambda: None):
    rank.open_device = lambda *_: CardLike()
    startup._graph_obstacle = lambda *_: None
    prepare()


def spoil_picks_of_rank_1(condition):
    """In the graphs of the steps that have this attribute of `DecodeStep`."""
    accept = Decoder.accept

    def flawed(self, step):
        table = accept(self, step)
        return table + 1 if step.bucket and getattr(step, condition) and self._sampler.span.start else table

    Decoder.accept = flawed
