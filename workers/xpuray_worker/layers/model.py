"""One rank's part of a model, built from the architecture's list of layers."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xpuray_kernels.ops.delta import Accepted
from xpuray_kernels.ops.interface import Batch, Kernels
from xpuray_kernels.ops.lora import Routing
from xpuray_worker.distributed.interface import Collective
from xpuray_worker.layers.attention import PagedAttention
from xpuray_worker.layers.delta_net import GatedDeltaNet
from xpuray_worker.layers.feed_forward import ExpertsBesideMLP, GatedMLP, MixtureOfExperts, load_feed_forward
from xpuray_worker.layers.overlap import added_collectives, forward_in_halves
from xpuray_worker.layers.parts import Parts, RMSNorm
from xpuray_worker.layers.rotary import rotation_table
from xpuray_worker.layers.sandwich import Ending, norm_after
from xpuray_worker.layers.vocabulary import Vocabulary
from xpuray_worker.loading.lora.bank import AdapterBank
from xpuray_worker.loading.weights import open_weights
from xpuray_worker.models import Architecture
from xpuray_worker.models.blocks import Attention, Layer
from xpuray_worker.models.drafters import FINAL_HIDDEN
from xpuray_worker.models.quantization import Scheme
from xpuray_worker.models.rope import Rope
from xpuray_worker.models.split import Part
from xpuray_worker.models.tensors import FINAL_NORM, vector


class Kept(NamedTuple):
    """The tokens of a step whose hidden states are wanted."""

    tokens: Tensor  # their indices
    routing: Routing | None


class Taps:
    """Keeps the hidden states that a drafter reads, as `DrafterArchitecture.taps` names them."""

    def __init__(self, layers: tuple[int, ...] = ()) -> None:
        self.layers = layers
        self._kept: dict[int, Tensor] = {}

    def offer(self, layer: int, hidden: Tensor) -> None:
        if layer in self.layers:
            self._kept[layer] = hidden if layer == FINAL_HIDDEN else hidden.clone()  # the residual changes in place

    def joined(self) -> Tensor:
        """[tokens, taps * hidden]"""
        parts = [self._kept[layer] for layer in self.layers]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


class LoadedLayer(NamedTuple):
    attention_norm: RMSNorm
    attention: PagedAttention | GatedDeltaNet
    mlp_norm: RMSNorm
    mlp: GatedMLP | MixtureOfExperts
    ending: Ending | None = None  # the norm that comes next must be built with it


def load_layer(
    parts: Parts, name: str, layer: Layer, tables: Mapping[Rope, Tensor], before: Ending | None = None
) -> LoadedLayer:
    """`before` is the ending of the layer whose output its first norm takes."""
    mixer, (mixer_tensors, mlp_tensors, norms) = layer.mixer, layer.tensors(name, parts.shard)
    attention = (
        PagedAttention(parts, mixer, mixer_tensors, tables[mixer.rope])
        if isinstance(mixer, Attention)
        else GatedDeltaNet(parts, mixer, mixer_tensors)
    )
    mlp = load_feed_forward(parts, layer.feed_forward, mlp_tensors)
    middle = ending = None
    if layer.output_norms:
        first, second = (parts.load_norm(norms.plain[each]) for each in layer.output_norms)
        scale = parts.load(norms.plain["scalar"]) if layer.has_scalar else None
        middle, ending = Ending(first), Ending(second, scale, mlp.merge if isinstance(mlp, ExpertsBesideMLP) else None)
    attention_norm, mlp_norm = (norms.plain[each] for each in layer.norms)
    return LoadedLayer(
        norm_after(before, parts, attention_norm), attention, norm_after(middle, parts, mlp_norm), mlp, ending
    )


class Model:
    """Every rank makes the same calls, and none of them waits for the device."""

    def __init__(
        self, parts: Parts, max_model_len: int, on_progress: Callable[[int, int], None], layers: range | None = None
    ) -> None:
        """With `layers` it is a stage of a pipeline. Only the last has the vocabulary."""
        architecture = parts.architecture
        self._span = span = layers or range(architecture.num_layers)
        self.is_last = span.stop == architecture.num_layers
        on_progress(0, total := len(span) + 1)
        tables = {rope: rotation_table(rope, max_model_len).to(parts.weights.device) for rope in architecture.ropes}
        if self.is_last:
            self._vocabulary = Vocabulary(parts)
            self.head_rows = self._vocabulary.head_rows
        on_progress(1, total)
        self.layers: list[LoadedLayer] = []
        ending = None
        for name, layer in islice(architecture.layers.items(), span.start, span.stop):
            self.layers.append(load_layer(parts, name, layer, tables, ending))
            ending = self.layers[-1].ending
            on_progress(1 + len(self.layers), total)
        if self.is_last:
            self._final_norm = norm_after(ending, parts, vector(FINAL_NORM, architecture.hidden_size))
        self._join = ending and partial(ending.join, parts)
        self.parts = parts
        self.rotation_tables = tables
        self.hidden_size = architecture.hidden_size
        self.dtype = parts.weights.dtype
        self.adapters = parts.adapters
        self.cache_shapes = [layer.attention.cache_shape for layer in self.layers]
        self.classifier: Tensor | None = None  # [hidden], of a model that scores
        self._inlet: Tensor | None = None
        self._tapped: tuple[int, ...] = ()
        self.overlap_from: int | None = None  # eager steps with prompts run in halves from so many tokens
        self.num_collectives = 0  # that the last pass had to make

    def open_inlet(self, num_tokens: int, taps: tuple[int, ...]) -> Tensor:
        """From now on a pass starts from this tensor, and not from the embedding.

        For each token it has the residual stream, and then the drafter's `taps` that lie in earlier stages.
        """
        self._tapped = tuple(sorted(layer for layer in set(taps) if 0 <= layer < self._span.stop))
        width = (1 + sum(layer < self._span.start for layer in self._tapped)) * self.hidden_size
        self._inlet = torch.zeros(num_tokens, width, dtype=self.dtype, device=self.parts.weights.device)
        return self._inlet

    def forward(
        self,
        token_ids: Tensor,
        batch: Batch,
        caches: Sequence[Any],
        kept: Kept | None,
        taps: Taps | None = None,
        on_layer: Callable[[], None] = lambda: None,
    ) -> Tensor:
        """[tokens, hidden] after the final norm, for int64 ids within the vocabulary. It fills the batch's slots.

        With `kept`, the result has only those tokens, and the last layer can spare the others.
        `on_layer` is called after each layer has been launched. An earlier stage returns the next one's inlet.
        """
        taps = (taps or Taps()) if self.is_last else Taps(self._tapped)
        residual = self._first_residual(token_ids, batch, taps)
        is_shared = self.parts.collective.world_size > 1
        self.num_collectives = (self._inlet is None) + 2 * len(self.layers) if is_shared else 0
        run = self._in_halves if self._overlaps(batch) else self._whole
        update, residual = run(residual, batch, caches, kept, taps, on_layer)
        if not self.is_last:
            residual = self._join(update, residual) if self._join else residual + update
            return torch.cat((residual, taps.joined()), dim=1) if taps.layers else residual
        hidden = self._final_norm.add_and_forward(update, residual)
        taps.offer(self._span.stop, residual)
        taps.offer(FINAL_HIDDEN, hidden)
        return hidden

    def accept_tokens(self, caches: Sequence[Any], accepted: Accepted) -> None:
        """After a tentative batch. Attention has nothing to undo, as a later step overwrites the other positions."""
        for layer, cache in zip(self.layers, caches, strict=True):
            if isinstance(layer.attention, GatedDeltaNet):
                layer.attention.accept_tokens(cache, accepted)

    def embed(
        self, token_ids: Tensor, routing: Routing | None = None, image_rows: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        embedded = self._vocabulary.embed(token_ids, routing)
        return embedded if image_rows is None else embedded.index_copy_(0, *image_rows)

    def pin_routes(self, is_pinned: bool) -> None:
        """Sends every token to the same experts, under graphs too.

        A choice between experts turns a rounding into a large difference, so the self-check could compare nothing.
        """
        for layer in self.layers:
            if isinstance(layer.mlp, MixtureOfExperts):
                layer.mlp.pin_routes(is_pinned)

    def logits(self, hidden: Tensor, routing: Routing | None = None) -> Tensor:
        """[rows, tokens of this rank's shard] in the model's dtype."""
        return self._vocabulary.logits(hidden, routing)

    def pool(self, hidden: Tensor) -> Tensor:
        """In float32: the hidden states themselves, or [rows, 1] with the classifier's logits."""
        return hidden.float() if self.classifier is None else (hidden.float() * self.classifier).sum(1, keepdim=True)

    def _overlaps(self, batch: Batch) -> bool:
        if self.overlap_from is None or batch.host_context_lens is None:  # a graph
            return False
        return len(batch.positions) >= self.overlap_from and batch.num_decodes < len(batch.host_query_lens)

    def _whole(
        self,
        residual: Tensor,
        batch: Batch,
        caches: Sequence[Any],
        kept: Kept | None,
        taps: Taps,
        on_layer: Callable[[], None],
    ) -> tuple[Tensor, Tensor]:
        """The last block's output, and the residual that it has yet to join."""
        update: Tensor | None = None  # each block's output joins the residual inside the next norm
        for index, (attention_norm, attention, mlp_norm, mlp, _) in enumerate(self.layers):
            x = attention_norm.forward(residual) if update is None else attention_norm.add_and_forward(update, residual)
            taps.offer(self._span[index], residual)
            update = attention.forward(x, batch, caches[index])
            routing = batch.routing
            if kept is not None and index == len(caches) - 1:
                update, residual, routing = update[kept.tokens], residual[kept.tokens], kept.routing
            update = mlp.forward(mlp_norm.add_and_forward(update, residual), routing)
            on_layer()
        assert update is not None
        return update, residual

    def _in_halves(
        self,
        residual: Tensor,
        batch: Batch,
        caches: Sequence[Any],
        kept: Kept | None,
        taps: Taps,
        on_layer: Callable[[], None],
    ) -> tuple[Tensor, Tensor]:
        def mix(index: int, projected: Tensor) -> Tensor:
            taps.offer(self._span[index], residual)
            return self.layers[index].attention.mix(projected, batch, caches[index])

        self.num_collectives += added_collectives(len(self.layers), has_kept=kept is not None)
        return forward_in_halves(self.layers, residual, batch.routing, self.parts.collective, mix, kept, on_layer)

    def _first_residual(self, token_ids: Tensor, batch: Batch, taps: Taps) -> Tensor:
        if self._inlet is None:
            return self.embed(token_ids, batch.routing, batch.image_rows)
        residual, *tapped = torch.split(self._inlet[: len(token_ids)], self.hidden_size, dim=1)
        for layer, hidden in zip(self._tapped, tapped, strict=False):
            taps.offer(layer, hidden)
        return residual.clone(memory_format=torch.contiguous_format)


def load_model(
    architecture: Architecture,
    folder: Path | None,
    *,
    kernels: Kernels,
    collective: Collective,
    device: torch.device,
    dtype: torch.dtype,
    max_model_len: int,
    on_progress: Callable[[int, int], None],
    adapters: AdapterBank | None = None,
    scheme: Scheme | None = None,
    cache_dtype: torch.dtype | None = None,
    release_memory: Callable[[], None] = lambda: None,
    part: Part | None = None,
) -> Model:
    """Without a `folder` the weights are random. Positions must stay below `max_model_len`.

    `on_progress(done, total)` counts the vocabulary and the layers. Loading makes no collective call.
    """
    own = part.shard if part else architecture.shard(collective.rank, collective.world_size)
    weights = open_weights(architecture, folder, device, dtype, scheme)
    weights.release_memory = release_memory
    parts = Parts(architecture, own, weights, kernels, collective, cache_dtype or dtype, adapters, scheme)
    return Model(parts, max_model_len, on_progress, part.layers if part else None)
