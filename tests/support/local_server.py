"""The real API under uvicorn on loopback, over a real engine on a thread of this process."""

import asyncio
import itertools
import queue
import socket
import threading
import time
from contextlib import contextmanager, suppress

import uvicorn

from xpuray.api.app import build_api
from xpuray.lora.spool import Spool
from xpuray.metrics import Snapshot
from xpuray.supervision.open_images import OpenImages
from xpuray_worker.engine.loop import start_engine
from xpuray_worker.protocol.messages import Abort, FetchImage, Output, Submit


def wait_until(condition, wait_s=30):
    deadline = time.monotonic() + wait_s
    while not condition():
        assert time.monotonic() < deadline, "The condition did not come true in time."
        time.sleep(0.01)


class LocalStream:
    def __init__(self, service, ids):
        self.ids = ids
        self._service = service
        self._loop = asyncio.get_running_loop()
        self._arrived = []
        self._event = asyncio.Event()

    def deliver(self, output):
        def append():
            self._arrived.append((self.ids.index(output.id), output))
            self._event.set()

        self._loop.call_soon_threadsafe(append)

    async def read(self, wait_s):
        with suppress(TimeoutError):
            await asyncio.wait_for(self._event.wait(), wait_s)
        self._event.clear()
        arrived, self._arrived = self._arrived, []
        return arrived

    def cancel(self, index):
        self._service.abort(self.ids[index])

    def close(self):
        for key in self.ids:
            self._service.abort(key)


class LocalService:
    """A `TokenService`. A test may pause the engine, make `open` raise `refusal`, or fail what is open."""

    def __init__(self, settings):
        self.engine = start_engine(settings.engine_config("cpu"))
        self.capacity = self.engine.capacity
        self.spool = Spool()
        self.images = OpenImages()
        self._model_name = settings.model_names[0]
        self.live = True
        self.refusal = None
        self.streams = {}
        self.num_tokens = 0
        self._paused = False
        self._ids = itertools.count()
        self._inbox = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @property
    def healthy(self):
        return self._thread.is_alive() and self.refusal is None

    @property
    def idle(self):
        return not self.streams and self._inbox.empty() and not self.engine.busy

    def status(self):
        return {"num_running": self.engine.load.num_running}

    def metrics(self):
        running = self.engine.load.num_running
        return [Snapshot(model_name=self._model_name, state="ready", is_healthy=self.healthy, num_running=running)]

    def open(self, sequences):
        if self.refusal:
            raise self.refusal
        stream = LocalStream(self, [next(self._ids) for _ in sequences])
        for key, (prompt, sampling) in zip(stream.ids, sequences, strict=True):
            self.streams[key] = stream
            self._inbox.put(Submit(key, prompt, sampling))
        return stream

    def abort(self, key):
        if self.streams.pop(key, None):
            self._inbox.put(Abort(key))

    def fail_all(self, message):
        for key, stream in list(self.streams.items()):
            stream.deliver(Output(key, [], "error", error=message))

    @contextmanager
    def paused(self):
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def stop(self):
        self._inbox.put(None)
        self._thread.join(60)
        self.engine.close()

    def _run(self):
        while True:
            while not self._inbox.empty() or not self.engine.busy:
                match self._inbox.get():
                    case None:
                        return
                    case Abort(id=key):
                        self.engine.abort(key)
                    case submit:
                        self.engine.submit(submit)
            if self._paused:
                time.sleep(0.005)
            elif fetch := self.engine.next_fetch():
                self.engine.receive((self.images if isinstance(fetch, FetchImage) else self.spool).answer(fetch))
            elif report := self.engine.step():
                for output in report.outputs:
                    self.num_tokens += len(output.token_ids)
                    if stream := self.streams.get(output.id):
                        stream.deliver(output)


@contextmanager
def serve(settings, service):
    """Yields the server's URL. Several servers may share one service."""
    server = uvicorn.Server(uvicorn.Config(build_api(settings, service), log_level="warning", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(30)
