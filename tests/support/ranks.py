"""The real engine without Ray: one rank in this process, or a group of subprocesses whose supervisor is the test."""

import multiprocessing
import os
import secrets
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field

import pytest
import torch
from msgspec.structs import replace

from xpuray.lora.spool import Spool
from xpuray_worker.distributed import oneccl
from xpuray_worker.protocol.channel import SECRET_BYTES, Channel, accept, listen
from xpuray_worker.protocol.messages import (
    Failed,
    Fetch,
    FetchImage,
    FromRank,
    Hello,
    ImageData,
    Load,
    Pooling,
    Ready,
    Rendezvous,
    Sampling,
    StepReport,
    Submit,
    Wiring,
)

DEADLINE_S = 300.0
EXIT_DEADLINE_S = 20.0
POLL_S = 0.02

needs_oneccl = pytest.mark.skipif(not oneccl.is_installed(), reason="needs the oneccl extra")

# Importing torch takes longer than most tests, so ranks are forked from a process that has done only that.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["xpuray_worker.engine.rank", __name__])


class RankFailedError(Exception):
    def __init__(self, failed):
        super().__init__(f"{failed.kind}: {failed.message}\n{failed.traceback}")
        self.failed = failed


@dataclass
class Completion:
    """All the outputs of one request, joined."""

    request: Submit
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    num_cached_tokens: int = 0


class Answers(Spool):
    """To rank 0's fetches. `images` has the data of each by its digest."""

    def __init__(self):
        super().__init__()
        self.images, self.fetched_images = {}, []

    def answer(self, fetch):
        if isinstance(fetch, Fetch):
            return super().answer(fetch)
        self.fetched_images.append(fetch.digest)
        return ImageData(fetch.digest, self.images.get(fetch.digest, b""))


class Group:
    """`submit` takes a request, and `poll` returns the step reports that have come since it was last called."""

    def __init__(self, ready, submit, poll, spool):
        self.ready = ready
        self.spool = spool
        self.load = Load()
        self._submit = submit
        self._poll = poll
        self._num_requests = 0

    def generate(self, prompts, sampling, output=()):
        """Runs the prompts together to their end. `sampling` is one for all, or a list of one for each."""
        completions = {}
        settings = sampling if isinstance(sampling, list) else [sampling] * len(prompts)
        for prompt, each in zip(prompts, settings, strict=True):
            self._num_requests += 1
            request = Submit(self._num_requests, prompt, each, list(output))
            completions[request.id] = Completion(request)
            self._submit(request)
        unfinished = set(completions)
        deadline = time.monotonic() + DEADLINE_S
        while unfinished:
            assert time.monotonic() < deadline, f"requests {unfinished} did not end; the load is {self.load}"
            for report in self._poll():
                self.load = report.load
                for output in report.outputs:
                    assert output.error is None, output.error
                    completion = completions[output.id]
                    completion.token_ids += output.token_ids
                    completion.logprobs += output.logprobs or []
                    completion.prompt_logprobs += output.prompt_logprobs or []
                    completion.num_cached_tokens += output.num_cached_tokens
                    if output.finish_reason is not None:
                        unfinished.remove(output.id)
        return list(completions.values())

    def pool(self, prompts):
        """The one output of each, from a model that embeds or scores."""
        ids, outputs = range(self._num_requests + 1, self._num_requests + 1 + len(prompts)), {}
        self._num_requests += len(prompts)
        for number, prompt in zip(ids, prompts, strict=True):
            self._submit(Submit(number, prompt, Sampling(max_tokens=1, pooling=Pooling())))
        deadline = time.monotonic() + DEADLINE_S
        while len(outputs) < len(prompts):
            assert time.monotonic() < deadline, f"only {len(outputs)} of {len(prompts)} inputs were answered"
            for report in self._poll():
                self.load = report.load
                outputs |= {output.id: output for output in report.outputs}
        return [outputs[number] for number in ids]


@contextmanager
def one_thread():
    """On busy cores torch's threads spin waiting for each other, and small operations take many times as long."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def start_ranks(config, world_size=1, prepare=None, segments=None):
    """A context manager that gives a `Group`. Each of several ranks first calls `prepare` in its process.

    With `segments` of host memory, by rank, a lone rank has a process too, so that it can be killed.
    """
    if world_size == 1 and not segments:
        return _in_process(config)
    return _in_subprocesses(config, world_size, prepare, segments or {})


@contextmanager
def _in_process(config):
    from xpuray_worker.engine.loop import start_engine

    with one_thread(), closing(start_engine(config)) as engine:
        spool = Answers()

        def poll():
            while fetch := engine.next_fetch():
                engine.receive(spool.answer(fetch))
            return filter(None, [engine.step()])

        yield Group(engine.ready, engine.submit, poll, spool)


@contextmanager
def _in_subprocesses(config, world_size, prepare, segments):
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ranks-"))
        listener, address = listen(f"unix:{folder}/supervisor")
        stack.enter_context(listener)
        secret = secrets.token_bytes(SECRET_BYTES)
        for rank in range(world_size):
            wiring = Wiring(rank=rank, world_size=world_size, supervisor_address=address, secret=secret, folder=folder)
            arguments = config, replace(wiring, host_segment=segments.get(rank)), dict(os.environ), prepare
            process = _PROCESSES.Process(target=_run_rank, args=arguments)
            process.start()
            stack.callback(_reap, process)
        # Closing the channels is what tells the ranks to stop.
        channels = [
            stack.enter_context(closing(Channel(accept(listener, secret, DEADLINE_S), FromRank)))
            for _ in range(world_size)
        ]
        leader, ready = _bring_up(channels)
        spool = Answers()

        def poll():
            messages = [each for channel in channels for each in _receive(channel, POLL_S if channel is leader else 0)]
            for fetch in (message for message in messages if isinstance(message, Fetch | FetchImage)):
                leader.send(spool.answer(fetch))
            return [message for message in messages if isinstance(message, StepReport)]

        yield Group(ready, leader.send, poll, spool)


def _run_rank(config, wiring, environ, prepare):
    from xpuray_worker.engine.rank import run_rank

    os.environ.clear()
    os.environ.update(environ, OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    if prepare:
        prepare()
    run_rank(config, wiring)


def _bring_up(channels):
    """Rank 0's channel and its `Ready`, once every rank has sent one."""
    leader, ready = None, {}
    deadline = time.monotonic() + DEADLINE_S
    while len(ready) < len(channels):
        assert time.monotonic() < deadline, f"only {len(ready)} of {len(channels)} ranks became ready"
        for channel in channels:
            for message in _receive(channel, POLL_S):
                if isinstance(message, Hello) and message.rank == 0:
                    leader = channel
                elif isinstance(message, Rendezvous):
                    for follower in set(channels) - {channel}:
                        follower.send(message)
                elif isinstance(message, Ready):
                    ready[channel] = message
    return leader, ready[leader]


def _receive(channel, wait_s):
    messages = channel.receive(wait_s)
    for message in messages:
        if isinstance(message, Failed):
            raise RankFailedError(message)
    return messages


def _reap(process):
    process.join(EXIT_DEADLINE_S)
    process.kill()
    process.join()
