"""Computes masks on threads beside the step loop. A sequence whose mask is late sits steps out, and others go on."""

import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from xpuray_worker.running.structured_output.guide import Guide, Mask
from xpuray_worker.running.structured_output.vocabulary import ConstraintError, GuideError, Vocabulary
from xpuray_worker.scheduling.plan import StepMasks, StepPlan
from xpuray_worker.scheduling.scheduler import Scheduler
from xpuray_worker.scheduling.sequence import Sequence

DEADLINE_S = 60.0
IDLE_WAIT_S = 0.005  # new requests are read this often while only masks are awaited
# A step waits a little for the masks of the step before, or their sequences would take part in every other one only.
SHARE_OF_A_STEP = 0.1
LEAST_WAIT_S = 0.001
WAIT_FOR_EACH_S = 0.0001
LEAST_WAIT_WITH_DRAFTS_S = 0.01
SLOW_S = 0.02  # a sequence whose last mask took more CPU time than this moves to the slow pool
THREADS_A_POOL = 2


class _Job:
    """The masks of one sequence. While `future` runs, only its thread touches the guide."""

    def __init__(self, sequence: Sequence, vocabulary: Vocabulary) -> None:
        self._sampling = sequence.sampling
        self._vocabulary = vocabulary
        self._guide: Guide | None = None
        self.pool = "new"
        self.num_followed = sequence.prompt_len
        self.future: Future[None] | None = None
        self.asked_s = 0.0
        self.masks: list[Mask | None] = []  # after the tokens followed, and then after each draft; None frees the rest

    def follow(self, tokens: list[int], drafts: list[int], until_s: float) -> None:
        """Adds to `masks` one by one, so that those of the first drafts are of use if the others are late."""
        self._guide, masks = self._guide or Guide(self._sampling, self._vocabulary), self.masks
        if not masks:
            began_s = time.thread_time()
            masks.append(self._guide.follow(tokens))
            self.pool = "slow" if time.thread_time() - began_s > SLOW_S else "quick"
        if drafts and masks[0] is not None:
            for mask in self._guide.look_ahead(masks[0], drafts):
                masks.append(mask)
                if time.monotonic() > until_s:
                    break


class Masks:
    """Grammars that compile, slow ones and quick ones each have threads of their own, so none queues behind another."""

    def __init__(self, scheduler: Scheduler, vocabulary: Vocabulary) -> None:
        self._scheduler = scheduler
        self._vocabulary = vocabulary
        self._pools = {pool: ThreadPoolExecutor(THREADS_A_POOL, f"masks-{pool}") for pool in ("new", "quick", "slow")}
        self._jobs: dict[Sequence, _Job] = {}
        self._just_asked: list[Future[None]] = []

    @property
    def are_computing(self) -> bool:
        return any(job.future for job in self._jobs.values())

    def ask(self) -> bool:
        """Starts on every mask that can be computed now. Returns whether any sequence is guided."""
        before, self._jobs = self._jobs, {}
        for sequence in self._scheduler.guided():
            job = before.pop(sequence) if sequence in before else _Job(sequence, self._vocabulary)
            self._jobs[sequence] = job
            if sequence.is_held and job.future is None and not _is_sampling(sequence):
                is_quick, future = job.pool == "quick", self._start(sequence, job, [], 0.0)
                self._just_asked += [future] * is_quick
        for sequence, job in before.items():  # ended, or pushed far back in the queue
            sequence.is_held, sequence.has_quick_masks = sequence.is_guided, False
            if job.future:
                job.future.cancel()
        return bool(self._jobs)

    def collect(self, step_s: float) -> None:
        """Releases the sequences whose masks are ready. `step_s` is the time that the last step took."""
        if asked := self._just_asked:
            self._just_asked = []
            wait(asked, max(LEAST_WAIT_S, SHARE_OF_A_STEP * step_s) + WAIT_FOR_EACH_S * len(asked))
        for sequence, job in self._jobs.items():
            if job.future is None or sequence.ended:
                continue
            if job.future.done():
                self._finish(sequence, job, job.future)
            elif time.monotonic() - job.asked_s > DEADLINE_S:
                reason = f"The grammar took more than {DEADLINE_S:.0f} s over one token. Simplify it."
                self._scheduler.fail(sequence.id, reason)

    def for_step(self, plan: StepPlan, drafts: list[list[int]], step_s: float) -> StepMasks:
        """Of a plan whose sequences have these `drafts`. With any, all earlier steps must have been retired.

        The masks are computed while the device works on the step. Where they are late, fewer drafts can stand.
        """
        masked = {index: each for index, each in self._scheduler.masked(plan).items() if not each.ended}
        if ahead := {index: each for index, each in masked.items() if plan.width > 1 and each.has_quick_masks}:
            wait_s = max(LEAST_WAIT_WITH_DRAFTS_S, step_s)
            until_s = time.monotonic() + wait_s / 2
            wait([self._start(each, self._jobs[each], drafts[index], until_s) for index, each in ahead.items()], wait_s)
        places = {index: place * plan.width for place, index in enumerate(plan.all_sampled)}
        found: dict[int, Mask] = {}
        limits = []
        for index, sequence in masked.items():
            job = self._jobs[sequence]
            masks = job.masks[: plan.width if index in ahead else 1]
            found |= {places[index] + offset: mask for offset, mask in enumerate(masks) if mask is not None}
            if plan.width > 1 and (not masks or masks[-1] is not None):
                limits.append((index, len(masks) - 1))
            if job.future and job.future.done():
                self._finish(sequence, job, job.future)
        return StepMasks(list(found), b"".join(mask.tobytes() for mask in found.values()), limits)

    def wait_for_one(self) -> None:
        wait([job.future for job in self._jobs.values() if job.future], IDLE_WAIT_S, FIRST_COMPLETED)

    def close(self) -> None:
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)

    def _start(self, sequence: Sequence, job: _Job, drafts: list[int], until_s: float) -> Future[None]:
        tokens, job.num_followed = sequence.tokens(job.num_followed, sequence.num_tokens), sequence.num_tokens
        job.masks, job.asked_s = [] if tokens else job.masks[:1], time.monotonic()
        job.future, sequence.has_quick_masks = self._pools[job.pool].submit(job.follow, tokens, drafts, until_s), False
        return job.future

    def _finish(self, sequence: Sequence, job: _Job, future: Future[None]) -> None:
        job.future = None
        if (error := future.exception()) is None:
            sequence.is_guided = job.masks[0] is not None
            sequence.is_held = sequence.is_guided and job.num_followed < sequence.num_known_tokens
            sequence.has_quick_masks = job.pool == "quick"
        elif isinstance(error, ConstraintError):
            self._scheduler.fail(sequence.id, str(error), "constraint")
        else:  # not only our own: llguidance raises a panic as a BaseException
            reason = str(error) if isinstance(error, GuideError) else f"The grammar failed: {type(error).__name__}."
            self._scheduler.fail(sequence.id, reason)


def _is_sampling(sequence: Sequence) -> bool:
    return sequence.num_known_tokens > sequence.num_tokens
