"""Decides, by their checks, whether a group uses drafts and graphs. What fails is left out aloud."""

from collections.abc import Callable

from msgspec.structs import replace

from xpuray_kernels.out_of_memory import is_out_of_memory
from xpuray_worker.device import Device
from xpuray_worker.distributed.interface import Collective
from xpuray_worker.engine.self_check import SelfCheck
from xpuray_worker.engine.step_check import StepCheck
from xpuray_worker.protocol.messages import Capacity, Loading
from xpuray_worker.running.decoding import speculative_shapes
from xpuray_worker.running.runner import Runner
from xpuray_worker.scheduling.plan import token_buckets
from xpuray_worker.scheduling.sizing import graph_buckets

_CPU_WIDTH = 4  # a CPU has one kernel for all widths, and each token of the check costs it a whole step


class Proving:
    def __init__(
        self,
        runner: Runner,
        capacity: Capacity,
        check: SelfCheck,
        steps: StepCheck,
        collective: Collective,
        report: Callable[[Loading], None],
        turn_obstacle: Callable[[int], str | None],
    ) -> None:
        self._runner = runner
        self._capacity = capacity
        self._check = check
        self._steps = steps
        self._collective = collective
        self._report = report
        self._turn_obstacle = turn_obstacle
        self.fallbacks: list[str] = []

    def prove(self, device: Device, *, may_record: bool) -> tuple[Capacity, str | None]:
        """The capacity with what has passed, and why it has no graphs if they were tried.

        If it raises while it records, the supervisor starts a group without graphs.
        """
        self._check.check_eager()
        if speculation := self._capacity.speculation:
            widths = speculation.widths  # a card compiles kernels for each
            if device.kind == "cpu" or may_record:
                widths = (max(width for width in widths if width <= max(_CPU_WIDTH, widths[0])),)
            shapes = [(min(2, speculation.max_rows, speculation.max_tokens // width), width) for width in widths]
            if self._leaves_drafts_out(lambda: self._steps.problem(shapes, uses_graphs=False)):
                self._runner.decoder.drafter = None
        problem = self._try_graphs() if may_record else None
        if self._capacity.speculation:
            self._check.proofs.append(f"Steps with drafts agree with plain decoding, within {self._steps.worst:.1e}.")
        return self._capacity, problem

    def _try_graphs(self) -> str | None:
        buckets = graph_buckets(self._capacity.max_num_seqs)
        plain, wide = [(bucket, 1) for bucket in buckets], list(speculative_shapes(self._capacity, buckets))
        shapes, turns = sorted(plain + wide, key=lambda shape: -shape[0] * shape[1]), token_buckets(self._capacity)
        total = len(shapes) + len(turns)

        def record() -> str | None:
            for done, shape in enumerate(shapes):
                self._report(Loading("graphs", done, total))
                self._runner.decoder.capture(*shape)
            problem = self._check.graph_problem(buckets) or self._runner.sampler.sums.problem(self._collective)
            return problem or self._steps.problem(plain, uses_graphs=True)

        if problem := self._outcome(record, "a graph could not be recorded or replayed"):
            self._check.check_again("the graphs were")
            return problem
        self._report(Loading("graphs", len(shapes), total))
        self._leaves_drafts_out(lambda: self._steps.problem(wide, uses_graphs=True))
        if turns and (problem := self._try_turns(turns, total)):
            return problem
        self._capacity = replace(self._capacity, graph_buckets=buckets)
        self._report(Loading("graphs", total, total))
        return None

    def _try_turns(self, buckets: tuple[int, ...], total: int) -> str | None:
        """They come last, so the decodes keep their graphs if these fail. Returns what that has done to those."""

        def record() -> str | None:
            for done, bucket in enumerate(reversed(buckets), total - len(buckets)):
                self._report(Loading("graphs", done, total))
                self._runner.turns.capture(bucket)
            return self._steps.turn_problem(buckets[0]) or self._check.turn_problem(buckets)

        obstacle = self._turn_obstacle(buckets[-1])
        if not (problem := obstacle or self._outcome(record, "a graph could not be recorded or replayed")):
            self._capacity = replace(self._capacity, token_buckets=buckets)
            return None
        self.fallbacks.append(f"Short prompts run eagerly, which is slower, because {problem}.")
        if obstacle:
            return None
        self._check.check_again("the graphs of short prompts were")
        return self._outcome(lambda: self._steps.problem([(1, 1)], uses_graphs=True), "a graph could not be replayed")

    def _leaves_drafts_out(self, find_problem: Callable[[], str | None]) -> bool:
        if problem := self._outcome(find_problem, "a step with drafts failed"):
            self._capacity = replace(self._capacity, speculation=None)
            self.fallbacks.append(
                f"Speculative decoding is off, which is slower, because {problem}. "
                "Run `xpuray selftest`, and try --kernels triton."
            )
            self._check.check_again("the drafts were")
        return bool(problem)

    def _outcome(self, find_problem: Callable[[], str | None], failure: str) -> str | None:
        try:
            return find_problem()
        except RuntimeError as error:
            if is_out_of_memory(error) or self._collective.world_size > 1:  # the others are in the middle of a pass
                raise
            return f"{failure} ({' '.join(str(error).split())[:200]})"
