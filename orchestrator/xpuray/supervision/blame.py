"""Which rank and stage are at fault. The first to complain is usually a victim, so the strongest evidence decides."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xpuray.supervision.observations import Diagnostics, RankPlacement, RankStatus
from xpuray_worker.protocol.messages import Failed
from xpuray_worker.protocol.progress import Progress


@dataclass(frozen=True)
class Witness:
    """All that is known of one rank after a fault."""

    rank: int
    placement: RankPlacement
    status: RankStatus
    diagnostics: Diagnostics
    failure: Failed | None = None
    loss: str | None = None
    resting: bool = False  # it is alive in its loop, waiting for work or for a step's input
    pid: int | None = None
    phase: str = ""  # of start-up

    @property
    def progress(self) -> Progress:
        return self.status.progress or Progress()

    @property
    def stage(self) -> int:
        return self.placement.stage

    @property
    def is_silently_gone(self) -> bool:
        return not self.failure and bool(self.loss or self.status.state == "gone")

    @property
    def in_collective(self) -> bool:
        return self.progress.collectives_entered > self.progress.collectives_left


@dataclass(frozen=True)
class Verdict:
    kind: str
    rank: int | None  # None is "unattributed"
    evidence: str
    stage: int | None = None  # only in a pipeline, where it may be known although the rank is not


class Hold(NamedTuple):
    """A stage that has the input of a step, and does not hand it on."""

    step: int
    stage: int


def blame(witnesses: Sequence[Witness], kind: str, symptom: str, hold: Hold | None = None) -> Verdict:
    """`kind`, `symptom` and `hold` are what was noticed, and stand unless the witnesses show more."""
    for rule in _RULES:
        if findings := rule(witnesses):
            return _verdict(witnesses, kind, symptom, findings)
    complaints = [f"Rank {each.rank} reported {each.failure.message}." for each in witnesses if each.failure]
    if len(witnesses) == 1 or complaints or kind != "hang":  # where the group did answer, no rank is stuck
        return Verdict(kind, 0 if len(witnesses) == 1 else None, " ".join([symptom, *complaints]).strip())
    return _blame_hang(witnesses, symptom, hold)


def is_pipeline(witnesses: Sequence[Witness]) -> bool:
    return any(each.placement.stage for each in witnesses)


def raised_error(witnesses: Sequence[Witness]) -> str | None:
    """The error that a request may have caused, without the numbers that differ each time. A card's reset is none."""
    if _driver_reset(witnesses) or any(each.failure and is_copy_error(each.failure) for each in witnesses):
        return None
    for each in witnesses:
        if each.failure and each.failure.kind in ("exception", "out_of_memory"):
            message = each.failure.message
            return None if "DEVICE_LOST" in message else re.sub(r"0x\w+|[\d.]+( ?[KMG]iB| bytes)?", "", message)
    return None


def is_copy_error(failure: Failed) -> bool:
    """A copy to or from host memory failed, while the card itself was there."""
    return failure.message.startswith("CopyError:") and "DEVICE_LOST" not in failure.message


def had_card_reset(witnesses: Sequence[Witness]) -> bool:
    is_lost = any(each.failure and "DEVICE_LOST" in each.failure.message for each in witnesses)
    return is_lost or bool(_driver_reset(witnesses))


def crashed_rank(witnesses: Sequence[Witness]) -> int | None:
    """The first that died in native code. A driver that is being opened can also end the process with no signal."""
    for each in witnesses:
        if each.is_silently_gone and (each.phase == "device" or "Fatal Python error" in each.diagnostics.stack):
            return each.rank
    return None


Findings = list[tuple[str | None, int, str]]  # the kind of fault if this tells it, a rank, and why


def _own_error(witnesses: Sequence[Witness]) -> Findings:
    return [
        (each.failure.kind, each.rank, f"Rank {each.rank} raised {each.failure.message.rstrip('.')}.")
        for each in witnesses
        if each.failure and each.failure.kind != "peer"
    ]


def _unreachable(witnesses: Sequence[Witness]) -> Findings:
    """Before exits, since a rank behind a cut link looks as if it had left without a word."""
    return [
        ("unreachable", each.rank, f"The host of rank {each.rank}, {each.placement.node}, does not answer.")
        for each in witnesses
        if each.status.state == "unreachable"
    ]


def _exit(witnesses: Sequence[Witness]) -> Findings:
    return [
        ("exit", each.rank, f"Rank {each.rank} ended without a word: {each.loss or 'its process is gone'}.")
        for each in witnesses
        if each.is_silently_gone
    ]


def _stopped(witnesses: Sequence[Witness]) -> Findings:
    return [
        ("hang", each.rank, f"Rank {each.rank} is stopped by a signal or a debugger.")
        for each in witnesses
        if each.status.state == "stopped"
    ]


def _driver_reset(witnesses: Sequence[Witness]) -> Findings:
    return [
        (None, each.rank, f"The kernel log shows a reset of rank {each.rank}'s card, {each.placement.pci_address}.")
        for each in witnesses
        if each.placement.pci_address
        and any(each.placement.pci_address in line for line in each.diagnostics.kernel_log)
    ]


def _left_behind(witnesses: Sequence[Witness]) -> Findings:
    """A rank inside a collective or at a socket may only be waiting for the others, so it is never blamed here."""
    findings: Findings = []
    for each in witnesses:
        entered = [peer.progress.collectives_entered for peer in witnesses if peer.stage == each.stage]
        may_wait = each.in_collective or each.resting or each.progress.held_up
        if not may_wait and each.progress.collectives_entered == min(entered):
            counts = ", ".join(f"{count:,}" for count in entered)
            among_peers = f"is stuck outside any collective, and the ranks that share them have entered {counts}"
            how = among_peers if len(entered) > 1 else "is neither waiting for work nor for another rank"
            findings.append((None, each.rank, f"Rank {each.rank} {how}."))
    return findings if len(findings) == 1 else []


def _blame_hang(witnesses: Sequence[Witness], symptom: str, hold: Hold | None) -> Verdict:
    suspects, stage = witnesses, None
    if hold is not None:
        step, holders = hold.step, [each for each in witnesses if each.stage == hold.stage]
        is_opening = holders[0].rank == 0 and any(each.progress.handed_on < step for each in holders)
        waiting = [each.rank for each in holders if each.resting and each.progress.awaited == step]
        if waiting and not is_opening:
            symptom += f" Step {step:,} was handed to stage {hold.stage}, and has not reached rank {waiting[0]}."
        else:
            suspects, stage = holders, hold.stage
            what = f"has begun to open step {step:,}" if is_opening else f"has the input of step {step:,}"
            symptom += f" Stage {stage} {what}, and has not finished with it."
    if len(suspects) == 1:
        return Verdict("hang", suspects[0].rank, symptom, stage)
    if findings := _left_behind(suspects):
        return _verdict(witnesses, "hang", symptom, findings)
    return Verdict("hang", None, symptom, stage)


def _verdict(witnesses: Sequence[Witness], kind: str, symptom: str, findings: Findings) -> Verdict:
    found_kind, rank, _ = findings[0]
    evidence = " ".join([symptom, *(sentence for _, _, sentence in findings)]).strip()
    stages = {witnesses[each].stage for _, each, _ in findings}
    stage = stages.pop() if len(stages) == 1 and is_pipeline(witnesses) else None
    return Verdict(found_kind or kind, rank if len(findings) == 1 else None, evidence, stage)


_RULES = (_own_error, _unreachable, _exit, _stopped, _driver_reset)
