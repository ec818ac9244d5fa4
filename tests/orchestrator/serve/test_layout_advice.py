import logging
import re

import pytest

from benchmarks.shapes import write_shape
from tests.support.fake_cards import B60, FOUR_CARDS, GIB, Model, add_render_node
from xpuray.config.settings import parse_settings
from xpuray.hardware.cards import find_cards
from xpuray.hardware.host import Host
from xpuray.hardware.sysfs import read_gpus
from xpuray.serve.layout_advice import log_better_layout
from xpuray.supervision.observations import RankPlacement
from xpuray_worker.protocol.messages import Capacity, Link, Ready

THROUGH_THE_HOST, PEER_TO_PEER = Link(90e-6, 1.1e9), Link(42e-6, 10e9)
A750 = Model(0x56A1, "i915", 8 * GIB, ())


@pytest.fixture
def logged(tmp_path, caplog):
    def start(link, hosts=((B60, B60),), context=32768, **flags):
        (folder := tmp_path / "model").mkdir()
        placements = []
        for number, models in enumerate(hosts):
            (root := tmp_path / f"host {number}").mkdir()
            for address, model in zip(FOUR_CARDS, models, strict=False):
                add_render_node(root, address, model)
            environ = {"XPURAY_SYSROOT": str(root)}
            host = Host(str(number), "127.0.0.1", "python", (), 1, gpus=tuple(read_gpus(environ)))
            placements += [RankPlacement(host, card) for card in find_cards("xpu", environ)]
        model = write_shape("qwen3.5-27b", folder)
        given = {"model": model, "quantization": "sym_int4", "max_model_len": context, "tp": len(placements)} | flags
        given["tensor_parallel_size"] = given.pop("tp")
        limits = {"max_num_seqs": 8, "max_num_batched_tokens": 2048, "block_size": 64, "num_pages": 4096}
        graphs = (1, 8) * (link == PEER_TO_PEER)
        capacity = Capacity(max_model_len=context, vocab_size=248320, graph_buckets=graphs, **limits)
        ready = Ready(capacity=capacity, device="xpu", dtype="", kernels={}, collective="xccl", fallbacks=[], link=link)
        with caplog.at_level(logging.INFO, "xpuray.serve.layout_advice"):
            log_better_layout(parse_settings(given, environ={}), [(each, ready) for each in placements])
        return caplog.messages

    return start


@pytest.mark.parametrize("flags", [{}, {"max_model_len": "auto"}])
def test_through_the_host_the_log_gives_the_flags_of_a_pipeline(logged, flags):
    [line] = logged(THROUGH_THE_HOST, **flags)
    assert "(90 us, 1.1 GB/s), --tensor-parallel-size 1 --pipeline-parallel-size 2 would" in line
    assert float(re.search(r"prefill (\S+)x", line)[1]) >= 2 and ("context would" in line) == ("max_model_len" in flags)


@pytest.mark.parametrize(
    ("link", "more"),
    [
        (PEER_TO_PEER, {}),
        (None, {"tp": 1, "pipeline_parallel_size": 2}),
        (THROUGH_THE_HOST, {"hosts": [(B60, A750)]}),
        (THROUGH_THE_HOST, {"ranks_per_device": 2}),
    ],
    ids=["a fast link", "no all-reduce", "an unknown card", "a shared card"],
)
def test_the_log_is_silent_without_a_layout_that_is_known_to_be_much_faster(logged, link, more):
    assert logged(link, **more) == []


@pytest.mark.parametrize(("context", "num_lines"), [(16384, 1), (262144, 0)])
def test_a_faster_layout_is_named_only_if_it_holds_the_context(logged, context, num_lines):
    assert len(logged(Link(500e-6, 0.1e9), context=context, quantization="fp8")) == num_lines


def test_a_stage_is_not_advised_to_span_hosts(logged):
    [line] = logged(Link(500e-6, 0.1e9), hosts=[(B60, B60, B60), (B60,)])
    assert "--tensor-parallel-size 1 --pipeline-parallel-size 4" in line


def test_a_model_whose_files_have_gone_costs_only_the_advice(logged, tmp_path):
    [line] = logged(THROUGH_THE_HOST, model=str(tmp_path / "gone"))
    assert "were not compared" in line
