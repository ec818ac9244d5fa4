"""The cases of a delta net. Its states are compared too."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from xpuray_kernels.autotune.trial.cases.inputs import Case, Cases
from xpuray_kernels.ops.delta import Accepted, DeltaShape, DeltaWeights, States
from xpuray_kernels.ops.interface import Batch

_ROW_ALIGNMENT = 16


def delta(cases: Cases) -> Iterator[Case]:
    shape, device = cases.shapes.delta, cases.device
    assert shape is not None
    rates = torch.logspace(-3, 1, shape.value_heads, device=device)  # from a long memory to almost none
    conv, norm = cases.random(shape.conv_width, shape.channels) / 2, cases.random(shape.value_size)
    weights = DeltaWeights(shape, conv, rates, cases.random(shape.value_heads).float(), norm, 1e-6)
    steps = {  # new tokens and context of each sequence
        "one": [(1, cases.context)],
        "batch": [(1, 1 + index) for index in range(cases.row_counts["batch"])],
        "prompt": [(1, 70), (cases.prompt, cases.context), (5, 5)],
    }
    for name, step in steps.items():
        yield _delta_case(cases, name, weights, step)
    yield _tentative_case(cases, weights)


def _delta_case(cases: Cases, name: str, weights: DeltaWeights, step: list[tuple[int, int]]) -> Case:
    states = _delta_states(cases, weights.shape, len(step))
    recurrent = cases.kernels.delta.recurrent_states(states)
    projected, batch = _delta_step(cases, weights.shape, step)
    is_compared = True

    def advance() -> tuple[Tensor, ...]:
        nonlocal is_compared
        output = cases.kernels.delta.delta_net(projected, weights, states, batch)
        if not is_compared:  # in some layouts, to flatten the states is to copy them, which must not be timed
            return (output,)
        is_compared = False
        results = output, recurrent.flatten(2), states.conv.flatten(1)
        return tuple(result for result in results if result.numel())

    return Case(name, advance)


def _tentative_case(cases: Cases, weights: DeltaWeights) -> Case:
    """Two sequences keep some of their tokens and one leaves a snapshot. Then all three slots decode."""
    backend, shape, width = cases.kernels.delta, weights.shape, 5
    states = _delta_states(cases, shape, 3, 2 * width)
    drafts, batch = _delta_step(cases, shape, [(width, 70)] * 2)
    batch = replace(batch, num_decodes=2, decode_width=width, is_tentative=True)
    counts, save_slots, save_counts = torch.tensor([[width, 2], [2, 0], [3, 0]], device=cases.device)
    accepted = Accepted(width, batch.require_state_slots(), counts, save_slots, save_counts)
    projected, later = _delta_step(cases, shape, [(1, 71)] * 3)

    def verify_and_go_on() -> tuple[Tensor, ...]:
        output = backend.delta_net(drafts, weights, states, batch)
        backend.accept_tokens(weights, states, accepted)
        decoded = backend.delta_net(projected, weights, states, later)
        return output, decoded, backend.recurrent_states(states).flatten(2)

    return Case("tentative", verify_and_go_on, False)


def _delta_step(cases: Cases, shape: DeltaShape, step: list[tuple[int, int]]) -> tuple[Tensor, Batch]:
    unused = torch.empty(0, device=cases.device)
    state_slots = torch.arange(len(step), device=cases.device).flip(0)
    batch = replace(cases.batch(step, unused, unused, unused), state_slots=state_slots)
    width = shape.channels + shape.value_heads * (shape.value_size + 2)
    return cases.random(sum(batch.host_query_lens), width + -width % _ROW_ALIGNMENT)[:, :width], batch


def _delta_states(cases: Cases, shape: DeltaShape, num_slots: int, max_logged: int = 0) -> States:
    states = States.allocate(shape, num_slots, cases.dtype, cases.device, max_logged)
    for tensor in (states.conv, cases.kernels.delta.recurrent_states(states)):
        tensor.copy_(cases.random(*tensor.shape))
    return states
