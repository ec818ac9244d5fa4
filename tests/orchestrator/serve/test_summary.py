from tests.support.staged_status import pipeline, replica, worker
from xpuray.serve.summary import summarize_ranks


def test_without_a_pipeline_the_line_names_the_cards():
    assert summarize_ranks(replica()) == "2 ranks on xpu:0, xpu:1"
    assert summarize_ranks(replica(workers=[worker(0, device="cpu")])) == "1 rank on cpu"


def test_a_pipeline_is_told_from_its_first_stage_with_hosts_if_there_are_several():
    status = pipeline()
    assert summarize_ranks(status) == "4 ranks in 2 stages: layers 0-34 on xpu:0 + xpu:1, layer 35 on xpu:2 + xpu:3"
    for each in status["workers"][2:]:
        each["node"] = "bench-2"
    assert "xpu:1 at bench-2, layer 35 on xpu:2 + xpu:3 at bench-1" in summarize_ranks(status)
