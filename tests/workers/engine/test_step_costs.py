import pytest
from msgspec.structs import replace

from tests.support.modelled_machines import ARCHITECTURES, Machine
from tests.support.scheduler_bench import speculation_of
from tests.support.simulation import LONG_CONTEXT
from xpuray_worker.engine.step_costs import measure_costs_s
from xpuray_worker.protocol.messages import Work
from xpuray_worker.scheduling.plan import decode_plan
from xpuray_worker.scheduling.work import work_of

CAPACITY = replace(LONG_CONTEXT, max_num_seqs=256, max_num_batched_tokens=40_000)
STEPS = [Work(1, 1), Work(1, 8, 0, 0, 8 * 30_000), Work(1, 0, 20_480, 20_480**2 // 2), Work(1, 0, 2048, 2048 * 30_000)]


@pytest.mark.parametrize("speed", [1, 10, 100])
@pytest.mark.parametrize("model", range(len(ARCHITECTURES)))
def test_a_few_small_steps_predict_large_ones(model, speed):
    machine, times_s = Machine(model, speed), []

    def time_s(plan):
        times_s.append(machine.time_s(work_of(plan)))
        return times_s[-1]

    costs_s = measure_costs_s(CAPACITY, time_s)
    for work in STEPS:
        predicted_s = sum(cost * amount for cost, amount in zip(costs_s, work, strict=True))
        assert 1 / 3 < predicted_s / machine.time_s(work) < 60, work
    assert sum(times_s) < 40 * machine.time_s(Work(1, 0, 16))


@pytest.mark.parametrize("speed", [1, 10, 100])
@pytest.mark.parametrize("model", range(len(ARCHITECTURES)))
def test_the_narrowest_step_with_drafts_predicts_wide_ones(model, speed):
    """A prediction of under 0.1 s delays no alarm, however far off it is."""
    machine, capacity = Machine(model, speed), replace(CAPACITY, speculation=speculation_of(2, 5, 16))
    costs_s = measure_costs_s(capacity, lambda plan: machine.time_s(work_of(plan)))
    for rows, start, width, passes in ((1, 10, 16, 0), (1, 30_000, 8, 7), (32, 10, 5, 4), (8, 30_000, 5, 4)):
        work = work_of(replace(decode_plan([0] * rows, [start] * rows, (), width), draft_passes=passes))
        predicted_s = sum(cost * amount for cost, amount in zip(costs_s, work, strict=True))
        assert machine.time_s(work) / 3 < predicted_s < max(0.1, 60 * machine.time_s(work)), work


@pytest.mark.parametrize("limits", [{"max_model_len": 2}, {"max_num_batched_tokens": 1, "max_num_seqs": 1}])
def test_the_steps_keep_to_the_smallest_limits(limits):
    capacity = replace(CAPACITY, **limits)

    def time_s(plan):
        assert sum(plan.counts) <= capacity.max_num_batched_tokens and len(plan.rows) <= capacity.max_num_seqs
        assert plan.starts[0] + plan.counts[0] < capacity.max_model_len
        return 1.0

    assert min(measure_costs_s(capacity, time_s)) > 0
