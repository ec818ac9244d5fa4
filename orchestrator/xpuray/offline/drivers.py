"""Runs a batch of choices to their end: on an engine in this process, or on a group of Ray actors."""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from anyio.from_thread import BlockingPortal, start_blocking_portal

from xpuray.config.settings import Settings
from xpuray.hardware.host_segments import own_segment
from xpuray.lora.spool import Spool
from xpuray.requests.output_processor import OutputProcessor
from xpuray.requests.pooling_results import PooledInput
from xpuray.supervision.drafter_watch import DrafterWatch
from xpuray.supervision.open_images import OpenImages
from xpuray.supervision.queue_limit import MAX_QUEUED_TOKENS, count_tokens
from xpuray.supervision.service import TokenService
from xpuray_worker.protocol.messages import Capacity, FetchImage, Submit

if TYPE_CHECKING:
    from xpuray_worker.engine.encoder.loop import EncoderEngine
    from xpuray_worker.engine.loop import Engine

Result = TypeVar("Result")
Choice = OutputProcessor | PooledInput
OnFinish = Callable[[Choice], None]

_READ_WAIT_S = 5.0

logger = logging.getLogger(__name__)


class Driver(Protocol):
    capacity: Capacity
    spool: Spool

    def run(self, choices: Sequence[Choice], on_finish: OnFinish) -> None:
        """Leaves nothing running, even when it raises or is interrupted."""


@contextmanager
def open_driver(settings: Settings) -> Iterator[Driver]:
    # Each branch imports its own needs: one rank must do without Ray, and several need no engine here.
    with ExitStack() as stack:
        if settings.world_size == 1:
            from xpuray.hardware.cards import resolve_device
            from xpuray_worker.engine.loop import start_engine

            config = settings.engine_config(resolve_device(settings.device))
            segment, fallbacks = stack.enter_context(own_segment(config))
            for fallback in fallbacks:
                logger.warning("%s", fallback)
            yield _EngineDriver(stack.enter_context(closing(start_engine(config, segment=segment))))
        else:
            from xpuray.cluster.runtime import ray_runtime

            stack.enter_context(ray_runtime(settings.device))
            from xpuray.serve.supervisor import supervise_on_ray  # Ray is imported after the runtime's switches

            async def start() -> Capacity:
                asyncio.get_running_loop().set_default_executor(_LastingExecutor())
                await supervisor.start()
                return supervisor.capacity

            # An event loop of its own, so that `LLM` also works where one is running already, as in a notebook.
            portal = stack.enter_context(start_blocking_portal(name="xpuray-llm"))
            supervisor = supervise_on_ray(settings)
            stack.callback(portal.call, supervisor.stop)
            yield _ServiceDriver(supervisor, _call(portal, start), settings.max_num_queued_seqs, portal)


class _EngineDriver:
    def __init__(self, engine: "Engine | EncoderEngine") -> None:
        self._engine = engine
        self._next_id = 0
        self._drafter_watch = DrafterWatch()
        self._images = OpenImages()
        self.capacity = engine.capacity
        self.spool = Spool()

    def run(self, choices: Sequence[Choice], on_finish: OnFinish) -> None:
        with self._images.holding([image for choice in choices for image in choice.images]):
            self._run(choices, on_finish)

    def _run(self, choices: Sequence[Choice], on_finish: OnFinish) -> None:
        engine = self._engine
        unfinished = dict(enumerate(choices, self._next_id))
        self._next_id += len(choices)
        try:
            for key, choice in unfinished.items():
                engine.submit(Submit(key, choice.prompt, choice.sampling))
            while engine.busy:
                report = engine.step()
                while (fetch := engine.next_fetch()) is not None:
                    engine.receive(
                        self._images.answer(fetch) if isinstance(fetch, FetchImage) else self.spool.answer(fetch)
                    )
                if report is None:
                    continue
                self._drafter_watch.note(report.load)
                for output in report.outputs:
                    if output.id in unfinished and unfinished[output.id].advance(output):
                        on_finish(unfinished.pop(output.id))
                        if output.finish_reason is None:
                            engine.abort(output.id)
        except BaseException:
            engine.reset()
            raise


class _LastingExecutor(ThreadPoolExecutor):
    """Python shuts thread pools before its exit hooks, where an `LLM` that was left open still has ranks to stop."""

    def submit(self, fn: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        if threading.main_thread().is_alive():
            return super().submit(fn, *args, **kwargs)
        done: Future[Result] = Future()
        done.set_result(fn(*args, **kwargs))
        return done


def _call(portal: BlockingPortal, work: Callable[..., Awaitable[Result]], *arguments: object) -> Result:
    """Unlike `portal.call`, it cancels the work when the caller is interrupted."""
    future = portal.start_task_soon(work, *arguments)
    try:
        return future.result()
    finally:
        future.cancel()


class _ServiceDriver:
    def __init__(self, service: TokenService, capacity: Capacity, max_queued: int, portal: BlockingPortal) -> None:
        self._service = service
        # Enough are open to refill the batch at once, and too few to overflow the service's queue.
        self._max_open = capacity.max_num_seqs + min(capacity.max_num_seqs, max_queued)
        self._portal = portal
        self.capacity = capacity
        self.spool = service.spool

    def run(self, choices: Sequence[Choice], on_finish: OnFinish) -> None:
        _call(self._portal, self._run, choices, on_finish)

    async def _run(self, choices: Sequence[Choice], on_finish: OnFinish) -> None:
        waiting = iter(choices)
        largest = sorted((count_tokens([(choice.prompt, choice.sampling)]) for choice in choices), reverse=True)
        num_tasks = max(1, sum(total <= MAX_QUEUED_TOKENS for total in accumulate(largest[: self._max_open])))
        with self._service.images.holding([image for choice in choices for image in choice.images]):
            tasks = [asyncio.create_task(self._work_through(waiting, on_finish)) for _ in range(num_tasks)]
            try:
                await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()

    async def _work_through(self, waiting: Iterator[Choice], on_finish: OnFinish) -> None:
        for choice in waiting:
            with closing(self._service.open([(choice.prompt, choice.sampling)])) as stream:
                while not any(choice.advance(output) for _, output in await stream.read(_READ_WAIT_S)):
                    pass
            on_finish(choice)
