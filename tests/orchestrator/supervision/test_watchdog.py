import pytest

from xpuray.supervision.observations import RankStatus
from xpuray.supervision.pipeline import Pipeline
from xpuray.supervision.predictor import Predictor
from xpuray.supervision.watchdog import COMPILATION_S, FLOOR_S, READY, Watchdog
from xpuray_worker.protocol.messages import Work
from xpuray_worker.protocol.progress import Progress


def first_alarm_s(page_at, cost_s=0.01):
    watchdog = Watchdog(Pipeline([0]))
    watchdog.predictor = Predictor((cost_s,) * len(Work._fields), (1,) * len(Work._fields))
    watchdog.phase_reported(0, READY)
    alarms = (
        each for each in range(400) if watchdog.check(1.0, [RankStatus("running", page_at(each))], work_is_due=True)
    )
    return next(alarms, None)


@pytest.mark.parametrize(("last_wait_s", "alarm_s"), [(400, None), (16, 16 + FLOOR_S)])
def test_waiting_for_a_mask_is_no_hang_for_as_long_as_the_loop_goes_round(last_wait_s, alarm_s):
    assert first_alarm_s(lambda second: Progress(mask_waits=min(second, last_wait_s))) == alarm_s


def test_a_long_step_lives_by_its_marks_and_is_caught_within_30_s_of_the_last():
    def page_at(second):
        return Progress(planned=1, marks=min(second, 200) // 2, in_flight=Work(1, 0, 200))

    assert 200 < first_alarm_s(page_at) < 230


@pytest.mark.parametrize(("compiling_s", "alarm_s"), [(100, 100 + FLOOR_S), (400, COMPILATION_S)])
def test_a_kernel_that_compiles_is_given_time_but_not_for_ever(compiling_s, alarm_s):
    assert first_alarm_s(lambda second: Progress(planned=1, compilations=1 + (second >= compiling_s))) == alarm_s


@pytest.mark.parametrize(("held_up", "hold"), [(1, None), (0, (1, 1))])
def test_a_last_stage_that_sits_on_a_step_is_stuck_unless_a_busy_stage_keeps_it_from_sending_a_plan(held_up, hold):
    watchdog = Watchdog(Pipeline([1, 0]))
    watchdog.predictor = Predictor((0.01,) * len(Work._fields), (1,) * len(Work._fields))
    for rank in range(2):
        watchdog.phase_reported(rank, READY)
    last = RankStatus("running", Progress(planned=2, handed_on=2, held_up=held_up))
    firsts = (RankStatus("running", Progress(planned=2, handed_on=1, marks=second)) for second in range(100))
    alarms = filter(None, (watchdog.check(1.0, [last, first], work_is_due=True) for first in firsts))
    assert next((alarm.hold for alarm in alarms), None) == hold
