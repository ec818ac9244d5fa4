"""Brings the ranks of a tensor-parallel group to one backend for the maths that each of them repeats.

Every rank norms the hidden state, routes it to experts, runs a drafter's small matmuls and picks the token. Were two
backends to round differently, the ranks could add up parts of different experts, or verify different drafts.
"""

from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np

from xpuray_kernels.autotune.selection import REFERENCE, Selection
from xpuray_kernels.backends.registry import BACKENDS
from xpuray_kernels.ops.interface import UnsupportedError
from xpuray_worker.device import Device
from xpuray_worker.distributed.interface import Collective
from xpuray_worker.distributed.numbers import gather_numbers

REPLICATED = ("norm", "linear", "quantized", "experts", "sample")

Loaded = TypeVar("Loaded")
Errors = Mapping[tuple[str, str], float]  # by operation and backend, of those that missed on the model's layers

# A rank's bid for a backend is its cost in thousandths, or one of these. Each outweighs all ranks' bids before it.
_UNTRIED, _MISSED, _UNUSABLE = 1 << 30, 1 << 40, 1 << 55


def agree(selection: Selection, errors: Errors, device: Device, collective: Collective) -> dict[str, str]:
    """The fastest over all ranks, of the backends that passed on each. Else the reference, or the least wrong."""
    if collective.world_size == 1:
        return {}
    names, costs = list(BACKENDS), selection.costs

    def bid(operation: str, name: str) -> int:
        if (operation, name) in errors:
            return round(_MISSED * (1 + min(errors[operation, name], 1) * 100))
        if name in costs.get(operation, ()):
            return round(1000 * costs[operation][name])
        return _UNTRIED if name == REFERENCE else _UNUSABLE

    own = device.upload([[bid(operation, name) for name in names] for operation in REPLICATED])
    bids = np.array(collective.all_gather(own).tolist())  # [ranks, operations, backends]
    return {operation: names[best] for operation, best in zip(REPLICATED, bids.sum(0).argmin(1), strict=True)}


def loading_again_if_refused(load: Callable[[str | None], Loaded], device: Device, collective: Collective) -> Loaded:
    """A vendor's kernel may refuse a weight that no check has seen, on one rank. Then all choose and load again."""
    loaded = refusal = None
    try:
        loaded = load(None)
    except UnsupportedError as error:
        refusal = str(error)
    if not any(gather_numbers(loaded is None, device, collective)):
        assert loaded is not None
        return loaded
    del loaded  # the handler is left too, whose traceback holds the weights that were loaded
    return load(refusal)
