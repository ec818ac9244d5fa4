"""An event loop whose clock jumps to the next timer, so that minutes pass in milliseconds."""

import asyncio


class _Jumps:
    now_s = 0.0

    def select(self, timeout):
        assert timeout is not None, "every task waits, and no timer is set"
        self.now_s += timeout
        return []


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self._selector = _Jumps()

    def time(self):
        return self._selector.now_s

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass


def run_in_virtual_time(coroutine):
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(coroutine)
