import pytest

from xpuray_worker.protocol.messages import Capacity
from xpuray_worker.running.warm_up import warm_up_plans


@pytest.mark.parametrize("num_stages", [1, 2, 4])
def test_warm_up_makes_the_largest_chunk_and_the_largest_batch_that_a_request_can_bring(num_stages):
    capacity = Capacity(
        max_model_len=131_072,
        max_num_seqs=64,
        max_num_batched_tokens=8192,
        block_size=64,
        num_pages=4096,
        vocab_size=1000,
        num_stages=num_stages,
    )
    plans = list(warm_up_plans(capacity))
    assert max(sum(plan.counts) for plan in plans) == 8192
    assert max(plan.num_decodes for plan in plans) == 64
