"""Runs layers on the two halves of a chunk by turns, so that one half computes while the other is summed over ranks.

From a mixer's output projection to the next mixer's input projection, each token is on its own. Attention and the
delta net lie outside that stretch, and see the whole chunk.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from xpuray_kernels.ops.lora import Routing
from xpuray_worker.distributed.interface import CALLS_OF_A_STARTED_SUM, Collective, StartedSum

if TYPE_CHECKING:
    from xpuray_worker.layers.model import Kept, LoadedLayer

_TILE = 128  # tokens: a cut between the matmuls' tiles leaves no more of them part empty than before


class _Half:
    def __init__(self, rows: slice, residual: Tensor, routing: Routing | None, collective: Collective) -> None:
        self._rows = rows
        self._residual = residual[rows]
        self._routing = routing and routing.of_tokens(rows.start, rows.stop)
        self._start = collective.start_all_reduce
        self._update: StartedSum | None = None

    def project_in(self, layer: "LoadedLayer") -> Tensor:
        norm, residual = layer.attention_norm, self._residual
        x = norm.forward(residual) if self._update is None else norm.add_and_forward(self.await_update(), residual)
        return layer.attention.input.forward(x, self._routing)

    def project_out(self, layer: "LoadedLayer", mixed: Tensor) -> None:
        self._update = self._start(layer.attention.output.share(mixed[self._rows], self._routing).contiguous())

    def feed_forward(self, layer: "LoadedLayer") -> None:
        x = layer.mlp_norm.add_and_forward(self.await_update(), self._residual)
        self._update = self._start(layer.mlp.share(x, self._routing).contiguous())

    def await_update(self) -> Tensor:
        assert self._update is not None
        wait, self._update = self._update, None
        return wait()


def forward_in_halves(
    layers: Sequence["LoadedLayer"],
    residual: Tensor,
    routing: Routing | None,
    collective: Collective,
    mix: Callable[[int, Tensor], Tensor],
    kept: "Kept | None" = None,
    on_layer: Callable[[], None] = lambda: None,
) -> tuple[Tensor, Tensor]:
    """The last block's output and the residual that it has yet to join, for two tokens or more.

    `mix(index, projected)` is a layer's attention or delta net. When it is called, `residual` is that layer's input.
    """
    count = len(residual)
    cut = (count + 1) // 2
    cut += -cut % _TILE if count > 2 * _TILE else 0
    halves = [_Half(rows, residual, routing, collective) for rows in (slice(0, cut), slice(cut, count))]
    for index, layer in enumerate(layers):
        mixed = mix(index, torch.cat([half.project_in(layer) for half in halves]))
        if kept is not None and index == len(layers) - 1:  # so few tokens have nothing to hide
            update, residual = layer.attention.output.forward(mixed[kept.tokens], kept.routing), residual[kept.tokens]
            update = layer.mlp.forward(layer.mlp_norm.add_and_forward(update, residual), kept.routing)
            on_layer()
            return update, residual
        for half in halves:
            half.project_out(layer, mixed)
        del mixed
        for half in halves:
            half.feed_forward(layer)
        on_layer()
    return torch.cat([half.await_update() for half in halves]), residual


def added_collectives(num_layers: int, *, has_kept: bool) -> int:
    """How many more calls the progress page counts than in a plain pass, which has two a layer."""
    return (num_layers - has_kept) * 2 * (2 * CALLS_OF_A_STARTED_SUM - 1)
