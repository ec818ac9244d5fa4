"""Chooses a backend for each operation: the fastest of those that agree with the reference on this device."""

import os
from collections.abc import Callable, Iterator, Mapping

import torch
from msgspec.structs import replace

from xpuray_kernels.autotune.ranking import choose, costs, passed
from xpuray_kernels.autotune.trial.memory import folder, recall_or_try, record_path
from xpuray_kernels.autotune.trial.records import Findings, Outcome, Shapes
from xpuray_kernels.backends.registry import BACKENDS, installed, load_backend, obstacle
from xpuray_kernels.ops.interface import OPERATIONS, OPTIONAL_OPERATIONS, Kernels

REFERENCE = "reference"
# Vendors have these for few shapes, so even a backend that was asked for by name may leave them to the reference.
MAY_BE_REFUSED = ("experts", "delta")
_LEAST_PACKED_WIDTH = 256


class BackendUnavailableError(RuntimeError):
    """A backend that was asked for by name cannot run here."""


class Selection:
    """The backends that passed their trials, less those that have been rejected since."""

    def __init__(
        self,
        choice: str,
        device: torch.device,
        shapes: Shapes,
        on_progress: Callable[[], None] = lambda: None,
        calls: Mapping[str, int] | None = None,
    ) -> None:
        """`calls` says how often a step runs each operation. Only "auto" falls back from a trial that failed."""
        self._device = device
        self._shapes = shapes
        self._calls = {operation: (calls or {}).get(operation, 1) for operation in shapes.operations}
        self._findings: dict[str, Findings] = {}
        self.fallbacks: list[str] = []  # a sentence for each
        if choice == "auto":
            if len(candidates := [name for name in installed(device) if _can_gain(name, shapes)]) > 1:
                self._try(candidates, on_progress)
                self._require_every_operation()
            elif device.type != "cpu":
                self.fallbacks.append(
                    "The slower reference kernels are in use, as no other backend is installed. Install Triton."
                )
        elif choice != REFERENCE:
            self._findings[choice] = findings = _prove(choice, device, shapes, on_progress)
            self.fallbacks += (f"The {choice} backend is left out for {each}." for each in problems(findings))
            self._try([name for name in installed(device) if BACKENDS[name].variant_of == choice], on_progress)

    @property
    def names(self) -> dict[str, str]:
        """The backend of each operation. The reference does those that no other is left for."""
        chosen = choose(self._findings, self._served_calls, graphs=self._shapes.graphs)
        return dict.fromkeys(OPERATIONS + OPTIONAL_OPERATIONS, REFERENCE) | chosen

    @property
    def costs(self) -> dict[str, dict[str, float]]:
        """By operation, of each backend that is left. That of `names` has the least."""
        return costs(self._findings, self._served_calls, graphs=self._shapes.graphs)

    @property
    def _served_calls(self) -> dict[str, int]:
        return {operation: count for operation, count in self._calls.items() if passed(self._findings, operation)}

    def reject(self, operation: str, name: str) -> None:
        if name in self._findings:
            outcomes = self._findings[name].outcomes | {operation: Outcome(operation, problem="it was rejected")}
            self._findings[name] = replace(self._findings[name], outcomes=outcomes)

    def load(self, names: Mapping[str, str]) -> Kernels:
        backends = {name: load_backend(name, self._device) for name in dict.fromkeys(names.values())}
        return Kernels.of({operation: backends[name] for operation, name in names.items()})

    def graph_problem(self, names: Mapping[str, str]) -> str | None:
        """That of the first operation whose backend passed only without a graph."""
        for operation in self._shapes.operations:
            name = names[operation]
            outcome = self._findings[name].outcomes.get(operation) if name in self._findings else None
            if outcome and (problem := outcome.graph_problem):
                return f"{name}'s {operation} failed its trial under a graph: {problem}. {self._try_again(name)}"
        return None

    def _try(self, names: list[str], on_progress: Callable[[], None]) -> None:
        self._findings |= {name: recall_or_try(name, self._device, self._shapes, on_progress) for name in names}
        self.fallbacks += self._trial_fallbacks(names)

    def _trial_fallbacks(self, names: list[str]) -> Iterator[str]:
        for name in names:
            for problem in problems(self._findings[name]):
                yield f"The {name} backend is left out for {problem}. {self._try_again(name)}."
        if names and not os.access(folder(), os.W_OK):
            yield f"Kernels are tried at every start, as {folder()} is not writable. Set XDG_CACHE_HOME."

    def _try_again(self, name: str) -> str:
        return f"To try it again, delete {record_path(name, self._device, self._shapes)}"

    def _require_every_operation(self) -> None:
        for operation in self._calls:
            if not passed(self._findings, operation):
                outcomes = {name: found.outcomes.get(operation) for name, found in self._findings.items()}
                reasons = "; ".join(f"{name}: {outcome.problem}" for name, outcome in outcomes.items() if outcome)
                raise BackendUnavailableError(
                    f"No backend can do {operation} on this device ({reasons or self._findings[REFERENCE].problem}). "
                    f"Run `xpuray doctor`, mend what it finds, and delete {folder()}."
                )


def _can_gain(name: str, shapes: Shapes) -> bool:
    """Packing pays where weights come from memory, and is not worth a trial's seconds for a toy."""
    is_float32 = shapes.dtype == "float32" and not shapes.has_fp8_cache
    return name != "packed" or (is_float32 and shapes.hidden_size >= _LEAST_PACKED_WIDTH)


def problems(findings: Findings) -> list[str]:
    if findings.problem:
        return [f"everything: {findings.problem}"]
    return [f"{each.operation}: {each.problem}" for each in findings.outcomes.values() if each.problem]


def _prove(name: str, device: torch.device, shapes: Shapes, on_progress: Callable[[], None]) -> Findings:
    """A backend that the operator named must pass for all its operations."""
    if reason := obstacle(name, device):
        raise BackendUnavailableError(f"--kernels {name} cannot be used: {reason}. Use --kernels auto.")
    findings = recall_or_try(name, device, shapes, on_progress)
    required = {op: each for op, each in findings.outcomes.items() if not (each.is_refusal and op in MAY_BE_REFUSED)}
    if failures := problems(replace(findings, outcomes=required)):
        raise BackendUnavailableError(
            f"--kernels {name} failed its check for {'; '.join(failures)}. "
            f"Use --kernels auto, or delete {record_path(name, device, shapes)} to try it again."
        )
    return findings
