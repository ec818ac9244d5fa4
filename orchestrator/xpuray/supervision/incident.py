"""The record of one fault, and its way to `/status`, the log and storage. It never holds the text of requests."""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from xpuray.supervision.blame import Verdict, Witness, is_pipeline
from xpuray.supervision.journal import Entry

FORMAT_VERSION = 1
UNATTRIBUTED = "unattributed"

_MAX_TEXT = 6000
_MAX_REQUESTS = 256
MAX_INCIDENTS = 50
# Counted from zero, since Prometheus sees no increase in a series that is born at one.
_KINDS = (
    *("exit", "hang", "unreachable", "exception", "out_of_memory"),
    *("collective", "wrong_answer", "config", "degraded", "replica"),
)

DoctorsFindings = Awaitable[list[str] | None]

logger = logging.getLogger(__name__)


class RankRecord(Struct, frozen=True, kw_only=True):
    rank: int
    pid: int | None
    node: str
    device: str
    state: str
    phase: str
    step_planned: int
    step_launched: int
    step_completed: int
    collectives_entered: int
    collectives_left: int
    stack: str
    # Optional in format 1, and only in a pipeline.
    stage: int | UnsetType = UNSET
    step_handed_on: int | UnsetType = UNSET
    step_awaited: int | UnsetType = UNSET  # 0 if it waited for no input


class RequestRecord(Struct, frozen=True):
    prompt_tokens: int
    output_tokens: int


class Incident(Struct, frozen=True, kw_only=True):
    version: int = FORMAT_VERSION
    time: str
    kind: str
    rank: int | None
    device: str | None
    verdict: str  # the rank, stage, device and node in words, or "unattributed"
    evidence: str
    action: str
    ranks: list[RankRecord]
    num_requests: int
    requests: list[RequestRecord]  # the oldest of them
    kernel_log: list[str]
    replica: int | UnsetType = UNSET  # optional in format 1; the supervisor does not know its own index
    stage: int | UnsetType = UNSET  # optional in format 1; only in a pipeline, if the stage at fault is known
    model: str | UnsetType = UNSET  # optional in format 1; only where a server has several


def _rank_record(witness: Witness, *, has_stages: bool) -> RankRecord:
    progress = witness.progress
    traceback = witness.failure.traceback[-_MAX_TEXT:] if witness.failure else ""  # its innermost frame is last
    record = RankRecord(
        rank=witness.rank,
        pid=witness.pid,
        node=witness.placement.node,
        device=witness.placement.device,
        state=witness.status.state,
        phase=witness.phase,
        step_planned=progress.planned,
        step_launched=progress.launched,
        step_completed=progress.completed,
        collectives_entered=progress.collectives_entered,
        collectives_left=progress.collectives_left,
        stack=traceback or witness.diagnostics.stack[-_MAX_TEXT:],
    )
    if has_stages:
        return replace(record, stage=witness.stage, step_handed_on=progress.handed_on, step_awaited=progress.awaited)
    return record


def _name_culprit(rank: RankRecord | None, stage: int | None) -> str:
    if rank is None:
        return UNATTRIBUTED if stage is None else f"stage {stage}"
    return f"rank {rank.rank}{_of_stage(rank)} ({rank.device} on {rank.node})"


def _of_stage(rank: RankRecord) -> str:
    return "" if rank.stage is UNSET else f" of stage {rank.stage}"


def make_incident(verdict: Verdict, action: str, witnesses: Sequence[Witness], requests: Sequence[Entry]) -> Incident:
    ranks = [_rank_record(each, has_stages=is_pipeline(witnesses)) for each in witnesses]
    culprit = None if verdict.rank is None else ranks[verdict.rank]
    return Incident(
        time=datetime.now(UTC).isoformat(timespec="milliseconds"),
        kind=verdict.kind,
        rank=verdict.rank,
        device=culprit.device if culprit else None,
        verdict=_name_culprit(culprit, verdict.stage),
        stage=UNSET if verdict.stage is None else verdict.stage,
        evidence=verdict.evidence[:_MAX_TEXT],
        action=action,
        ranks=ranks,
        num_requests=len(requests),
        requests=[RequestRecord(len(entry.prompt), len(entry.output)) for entry in requests[:_MAX_REQUESTS]],
        kernel_log=list(dict.fromkeys(line for each in witnesses for line in each.diagnostics.kernel_log)),
    )


def lost_replica(num_open: int) -> Incident:
    """The lengths of the requests went with the replica."""
    return Incident(
        time=datetime.now(UTC).isoformat(timespec="milliseconds"),
        kind="replica",
        rank=None,
        device=None,
        verdict=UNATTRIBUTED,
        evidence=f"The replica's own process died or fell silent. Sequences open at its last report: {num_open:,}.",
        action="Serve started another in its place.",
        ranks=[],
        num_requests=num_open,
        requests=[],
        kernel_log=[],
    )


def with_findings(evidence: str, findings: Sequence[str] | None) -> str:
    """`findings` is None if the doctor gave no answer."""
    if findings is None:
        return f"{evidence} Run `xpuray doctor` on its host."
    if not findings:
        return f"{evidence} `xpuray doctor` finds nothing wrong on its host."
    return f"{evidence} On its host, `xpuray doctor` finds: {' '.join(findings)}"


def describe(incident: Incident) -> str:
    """The incident as one message for a person, with the top of the stack of the rank at fault."""
    lines = [f"Incident: {incident.kind}, {incident.verdict}. {incident.evidence} {incident.action}"]
    lines += [
        f"  rank {each.rank}{_of_stage(each)} (pid {each.pid}, {each.state}, {each.phase}): {_describe_progress(each)}"
        for each in incident.ranks
    ]
    if incident.requests:
        lengths = ", ".join(f"{each.prompt_tokens}+{each.output_tokens}" for each in incident.requests[:8])
        more = ", ..." if incident.num_requests > 8 else ""
        lines.append(f"  {incident.num_requests} in flight, of prompt+output tokens: {lengths}{more}")
    lines += [f"  kernel: {line}" for line in incident.kernel_log]
    if incident.rank is not None:
        stack = incident.ranks[incident.rank].stack.strip()
        top = stack.splitlines()[-8:] if stack.startswith("Traceback") else stack.split("\n\n")[-1].splitlines()[:8]
        lines += [f"  | {line}" for line in top]
    return "\n".join(lines)


def _describe_progress(rank: RankRecord) -> str:
    if rank.state == "unreachable":  # its counts are zeros in place of a status
        return "its progress is unknown"
    handed_on = "" if rank.step_handed_on is UNSET else f", {rank.step_handed_on} handed on"
    awaited = f", {rank.step_awaited} awaited" if rank.step_awaited else ""
    return (
        f"step {rank.step_planned} planned, {rank.step_launched} launched, {rank.step_completed} completed"
        f"{handed_on}{awaited}; "
        f"{rank.collectives_entered} collectives entered, {rank.collectives_left} left"
    )


class IncidentBook:
    def __init__(self, keep: Callable[[Incident], None]) -> None:
        self.recent: deque[Incident] = deque(maxlen=MAX_INCIDENTS)
        self.counts = Counter(dict.fromkeys(_KINDS, 0))
        self._keep = keep
        self._inquests: set[asyncio.Task[None]] = set()

    def add(self, incident: Incident, findings: DoctorsFindings | None = None) -> None:
        """The doctor takes longer than a restart, so its findings are added when they come. Storing waits for them."""
        self.recent.append(incident)
        self.counts[incident.kind] += 1
        logger.error("%s", describe(incident))
        if findings is None:
            self._store(incident)
        else:
            inquest = asyncio.create_task(self._amend(incident, findings))
            self._inquests.add(inquest)
            inquest.add_done_callback(self._inquests.discard)

    def close(self) -> None:
        """What still waits for the doctor is stored without its findings."""
        for inquest in self._inquests:
            inquest.cancel()

    async def _amend(self, incident: Incident, findings: DoctorsFindings) -> None:
        amended = incident
        try:
            amended = replace(incident, evidence=with_findings(incident.evidence, await findings))
            logger.error("%s", amended.evidence)
            if incident in self.recent:
                self.recent[self.recent.index(incident)] = amended
        finally:
            self._store(amended)

    def _store(self, incident: Incident) -> None:
        try:
            self._keep(incident)
        except OSError as error:
            logger.error("The incident could not be stored: %s. Name another file with --incident-log.", error)
