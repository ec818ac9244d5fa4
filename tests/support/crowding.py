"""Brings a preemption about, also where windows or unused states leave a small cache room for every sequence."""

from xpuray_worker.scheduling.scheduler import Scheduler

_has_pages_for = Scheduler._has_pages_for


def crowd(set_attribute=setattr, after_tokens=40):
    """Unless memory has run out by then, it seems to once the youngest of several sequences has so much output."""

    def has_pages_for(scheduler, *work):
        *older, youngest = scheduler._running.values() or [None]
        is_crowded = older and len(youngest.output) >= after_tokens and not scheduler.load.num_preemptions
        return not is_crowded and _has_pages_for(scheduler, *work)

    set_attribute(Scheduler, "_has_pages_for", has_pages_for)
