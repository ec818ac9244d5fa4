"""Which rank is at fault. The first to complain is usually a victim, so evidence is taken in order of strength."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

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
    resting: bool = False  # it is alive in its loop, waiting for work
    pid: int | None = None
    phase: str = ""  # of start-up

    @property
    def progress(self) -> Progress:
        return self.status.progress or Progress()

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


def blame(witnesses: Sequence[Witness], kind: str, symptom: str) -> Verdict:
    """`kind` and `symptom` are what was noticed, and stand unless the witnesses show more."""
    # Where the group did answer, a rank that is not yet resting is not stuck.
    for rule in (*_RULES, _left_behind) if kind == "hang" else _RULES:
        if findings := rule(witnesses):
            found_kind, rank, _ = findings[0]
            evidence = " ".join([symptom, *(sentence for _, _, sentence in findings)]).strip()
            return Verdict(found_kind or kind, rank if len(findings) == 1 else None, evidence)
    complaints = [f"Rank {each.rank} reported {each.failure.message}." for each in witnesses if each.failure]
    return Verdict(kind, 0 if len(witnesses) == 1 else None, " ".join([symptom, *complaints]).strip())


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
    """A rank inside a collective may only be waiting for the others, so it is never blamed here."""
    if len(witnesses) == 1 or any(each.failure for each in witnesses):
        return []
    stuck = [each for each in witnesses if not each.in_collective and not each.resting]
    fewest = min(each.progress.collectives_entered for each in witnesses)
    behind = [each for each in stuck if each.progress.collectives_entered == fewest]
    if len(behind) != 1:
        return []
    counts = ", ".join(f"{each.progress.collectives_entered:,}" for each in witnesses)
    rank = behind[0].rank
    return [(None, rank, f"Rank {rank} is stuck outside any collective, and the ranks have entered {counts} of them.")]


_RULES = (_own_error, _unreachable, _exit, _stopped, _driver_reset)
