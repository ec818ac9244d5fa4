"""The life of one rank's process: join the group, start up, and then lead or follow."""

import gc
import os
import time
import traceback
from contextlib import suppress

from msgspec.structs import replace
from torch._C._distributed_c10d import PrefixStore, Store

from xpuray_kernels.backends.registry import on_compilation
from xpuray_kernels.out_of_memory import is_out_of_memory
from xpuray_worker.config import ConfigError, EngineConfig
from xpuray_worker.device import Device, open_device
from xpuray_worker.distributed.handoff import open_ring
from xpuray_worker.distributed.interface import Alone, Collective, CollectiveError
from xpuray_worker.distributed.numbers import gather_numbers
from xpuray_worker.distributed.rendezvous import host_store, join_store, listen_for_ranks
from xpuray_worker.distributed.selection import choose_collective, open_collective
from xpuray_worker.distributed.star import Gathered, Star
from xpuray_worker.engine.copying import Copier
from xpuray_worker.engine.encoder.loop import EncoderEngine
from xpuray_worker.engine.encoder.startup import names_an_encoder, start_encoder
from xpuray_worker.engine.following import EarlierFollower, Follower
from xpuray_worker.engine.loop import Engine, Shared
from xpuray_worker.engine.pipeline_loop import PipelineEngine
from xpuray_worker.engine.self_check import SelfCheckError
from xpuray_worker.engine.startup import start_runner
from xpuray_worker.engine.step_costs import measure_costs_s, timed_plan
from xpuray_worker.protocol.channel import Channel, ChannelClosedError, accept, connect, frame
from xpuray_worker.protocol.messages import (
    Abort,
    AdapterPart,
    Canary,
    CanaryPassed,
    Failed,
    Hello,
    ImageData,
    Loading,
    Ready,
    Rendezvous,
    Shutdown,
    StepReport,
    Submit,
    ToRank,
    Wiring,
)
from xpuray_worker.protocol.progress import BEAT_S, ProgressPage, offer_stacks
from xpuray_worker.running.encoder import Encoded, EncoderRunner
from xpuray_worker.running.launched import Launched
from xpuray_worker.running.marks import Marks
from xpuray_worker.running.runner import Runner
from xpuray_worker.running.stages import EarlierStage, LastStage, Pipeline, StageRunner
from xpuray_worker.running.structured_output.vocabulary import Vocabulary
from xpuray_worker.scheduling.copies import Copied
from xpuray_worker.scheduling.plan import StepPlan
from xpuray_worker.scheduling.sizing import RUNTIME_BYTES

CONNECT_DEADLINE_S = 30.0
JOIN_DEADLINE_S = 600.0

FromLeader = Shared | Gathered | Shutdown
FromPeer = FromLeader | Copied
Peers = list[Channel[FromPeer]]  # the followers on rank 0, and the leader on any other


def run_rank(config: EngineConfig, wiring: Wiring) -> None:
    """Returns when the group shuts down, or after telling the supervisor what went wrong."""
    supervisor: Channel[ToRank] = Channel(connect(wiring.supervisor_address, wiring.secret, CONNECT_DEADLINE_S), ToRank)
    peers: Peers = []
    try:
        supervisor.send(Hello(wiring.rank, os.getpid()))
        _serve(config, wiring, supervisor, peers)
    except Exception as error:
        with suppress(ChannelClosedError):
            supervisor.send(_describe(error))
    finally:
        supervisor.close()
        for peer in peers:
            peer.close()


def _serve(config: EngineConfig, wiring: Wiring, supervisor: Channel[ToRank], peers: Peers) -> None:
    def share(message: FromLeader) -> None:
        if peers:
            data = frame(message)
            with progress.held_up():  # a long prompt does not fit into the socket of a rank that is busy
                for peer in peers:
                    peer.send_frame(data)

    def reports() -> list[Copied]:
        return [message for peer in peers for message in peer.receive(0) if isinstance(message, Copied)]

    progress = ProgressPage(wiring.progress_folder, wiring.rank)
    if wiring.progress_folder is not None:
        offer_stacks(wiring.progress_folder, wiring.rank)
    supervisor.send(Loading("device"))
    device = open_device(config.device, wiring.device_index)
    if config.memory_share_bytes:
        device.keep_within(config.memory_share_bytes, RUNTIME_BYTES)
    collective, pipeline, fallbacks = _join_group(config, wiring, supervisor, peers, device, progress)
    if device.kind != "cpu":
        on_compilation(progress.started_compiling)
    if names_an_encoder(config, supervisor.send):
        _serve_encoder(config, wiring, supervisor, device, progress)
        return
    runner, ready = start_runner(config, device, collective, supervisor.send, wiring.host_segment, pipeline)
    runner.mark = Marks(progress, device).add
    ready = _with_timings(ready, runner, device, pipeline.group if pipeline else collective, supervisor)
    vocabulary = Vocabulary(config, ready.capacity.vocab_size)
    ready.fallbacks.extend(
        [*fallbacks, *(vocabulary.preload() if wiring.rank == 0 and not ready.capacity.pools else [])]
    )
    gc.freeze()  # a full collection over the model's objects would hold up a step
    supervisor.send(ready)

    store = runner.host_store
    if wiring.rank == 0:
        copier = Copier(store, wiring.world_size, reports) if store else None
        engine = PipelineEngine if pipeline else Engine
        _lead(engine(config, runner, ready, device, share, vocabulary, supervisor.send, copier), supervisor, progress)
        share(Shutdown())
    else:
        follower = EarlierFollower if isinstance(runner, EarlierStage) else Follower
        follower(runner, Copier(store) if store else None).follow(peers[0], supervisor)
    if pipeline:
        pipeline.ring.close()
    if store:
        store.close()
    device.release_memory()
    collective.close()


def _serve_encoder(
    config: EngineConfig, wiring: Wiring, supervisor: Channel[ToRank], device: Device, progress: ProgressPage
) -> None:
    runner, ready = start_encoder(config, device, supervisor.send, wiring.world_size)
    runner.mark = Marks(progress, device).add
    progress.stopped_compiling()
    gc.freeze()
    supervisor.send(ready)
    _lead(EncoderEngine(config, runner, ready, device, progress, supervisor.send), supervisor, progress)
    device.release_memory()


def _with_timings(
    ready: Ready, runner: Runner, device: Device, group: Collective, supervisor: Channel[ToRank]
) -> Ready:
    def time_s(plan: StepPlan) -> float:
        """The same figure on every rank."""
        supervisor.send(Loading("warm-up"))
        if device.kind != "cpu":  # the first run may compile, and uploads the tokens
            runner.run(plan)
            plan = replace(plan, admissions=[], new_pages=[])
        began_ns = time.perf_counter_ns()
        runner.run(plan)
        return max(gather_numbers(time.perf_counter_ns() - began_ns, device, group)) / 1e9

    costs_s = measure_costs_s(ready.capacity, time_s, runner.images.costs_s if runner.images else None)
    ready = replace(ready, costs_s=costs_s, memory=device.used_and_total_bytes())
    if not isinstance(runner, StageRunner):
        return ready
    time_s(timed_plan(ready.capacity, [0], 1))
    times_ns = gather_numbers(runner.own_ns, device, group)[:: -group.world_size // len(ready.stages)]
    stages = (replace(stage, decode_s=own / 1e9) for stage, own in zip(ready.stages, times_ns, strict=True))
    return replace(ready, stages=tuple(stages))


def _join_group(
    config: EngineConfig,
    wiring: Wiring,
    supervisor: Channel[ToRank],
    peers: Peers,
    device: Device,
    progress: ProgressPage,
) -> tuple[Collective, Pipeline | None, list[str]]:
    """The collective of this rank's stage, its links to the other stages, and its fallbacks."""
    if wiring.world_size == 1:
        return Alone(progress), None, []
    supervisor.send(Loading("rendezvous"))
    num_stages = config.pipeline_parallel_size
    size, name = wiring.world_size // num_stages, Alone.name
    fallbacks: list[str] = []
    if size > 1:  # rank 0's choice holds for all, and another only refuses a --collective that its host lacks
        name, fallbacks = choose_collective(config.collective, config.device, config.ranks_per_device)
    if wiring.rank == 0:
        store = _gather_followers(name, wiring, supervisor, peers)
    else:
        name, store = _find_leader(wiring, supervisor, peers)
        fallbacks = []
    if num_stages == 1:
        return open_collective(name, store, wiring, progress), None, fallbacks
    pipeline = Pipeline(Star(wiring, peers, progress), open_ring(store, wiring, num_stages, device, progress), store)
    if size == 1:
        return Alone(progress), pipeline, []
    own_store = PrefixStore(f"stage-{wiring.rank // size}", store)
    own_wiring = replace(wiring, rank=wiring.rank % size, world_size=size)
    return open_collective(name, own_store, own_wiring, progress), pipeline, fallbacks


def _gather_followers(backend: str, wiring: Wiring, supervisor: Channel[ToRank], peers: Peers) -> Store:
    listener, address = listen_for_ranks(wiring, "plans")
    with listener:
        store, store_address = host_store(wiring)
        supervisor.send(Rendezvous(address, store_address, backend))
        for _ in range(1, wiring.world_size):
            peers.append(Channel(accept(listener, wiring.secret, JOIN_DEADLINE_S), Copied | Gathered))
    return store


def _find_leader(wiring: Wiring, supervisor: Channel[ToRank], peers: Peers) -> tuple[str, Store]:
    for message in supervisor.receive(JOIN_DEADLINE_S):
        if isinstance(message, Rendezvous):
            try:
                peers.append(Channel(connect(message.plan_address, wiring.secret, CONNECT_DEADLINE_S), FromLeader))
            except OSError as error:
                raise CollectiveError(f"rank 0 could not be reached: {error}") from error
            return message.collective, join_store(message.store_address, wiring.world_size)
    raise CollectiveError(f"rank 0 did not open the rendezvous within {JOIN_DEADLINE_S:.0f} s")


def _lead(engine: Engine | EncoderEngine, supervisor: Channel[ToRank], progress: ProgressPage) -> None:
    """Returns when the supervisor says so or goes away."""
    is_held_up = False  # by an adapter or an image that is on its way
    while True:
        if not engine.busy:
            progress.beat()
        try:
            messages = supervisor.receive(0 if (engine.busy and not is_held_up) or engine.is_copying else BEAT_S)
        except ChannelClosedError:
            return
        for message in messages:
            if isinstance(message, Submit):
                engine.submit(message)
            elif isinstance(message, Abort):
                engine.abort(message.id)
            elif isinstance(message, Canary):
                engine.ask_canary(message)
            elif isinstance(message, CanaryPassed):
                engine.canary_passed()
            elif isinstance(message, AdapterPart | ImageData):
                engine.receive(message)
            elif isinstance(message, Shutdown):
                return
        if (report := engine.step()) is not None:
            supervisor.send(report)
        elif messages and not engine.busy:
            supervisor.send(StepReport([], engine.load))  # an abort emptied the engine
        while (fetch := engine.next_fetch()) is not None:
            supervisor.send(fetch)
        is_held_up = report is None and not engine.is_computing


def _describe(error: Exception) -> Failed:
    if isinstance(error, ConfigError):
        return Failed("config", str(error))
    message = f"{type(error).__name__}: {error}"
    trace = "".join(traceback.format_exception(error))
    if isinstance(error, CollectiveError | ChannelClosedError):
        return Failed("peer", message, trace)
    if isinstance(error, SelfCheckError):
        return Failed("wrong_answer", message, trace)
    calls = {frame.f_code.co_qualname for frame, _ in traceback.walk_tb(error.__traceback__)}
    stages = LastStage.open, LastStage.resume, EarlierStage.launch, EarlierStage.settle
    parts = (
        Runner.launch,
        Runner.sample,
        Launched.read_drafts,
        Launched.wait,
        EncoderRunner.launch,
        Encoded.wait,
        *stages,
    )
    is_in_a_step = any(part.__qualname__ in calls for part in parts)
    return Failed("out_of_memory" if is_out_of_memory(error) else "exception", message, trace, is_in_a_step)
