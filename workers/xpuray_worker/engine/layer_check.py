"""Runs one real layer of each kind, and measures how far each kernel is from the reference in float32."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from xpuray_kernels.autotune.comparing import ComparingBackend
from xpuray_kernels.ops.delta import Accepted, States
from xpuray_kernels.ops.interface import Batch, CacheShape, Kernels
from xpuray_worker.layers.delta_net import GatedDeltaNet
from xpuray_worker.layers.model import LoadedLayer, load_layer
from xpuray_worker.layers.parts import Parts, RMSNorm
from xpuray_worker.layers.rotary import rotation_table
from xpuray_worker.layers.sandwich import norm_after
from xpuray_worker.models import Architecture
from xpuray_worker.models.blocks import Attention, Layer
from xpuray_worker.models.tensors import Plain
from xpuray_worker.scheduling.pages import pages_for
from xpuray_worker.scheduling.sizing import Limits

# The longest prompt in one step, and the longest context, on the CPU and on a card.
_CPU_SIZES, _CARD_SIZES = (40, 2_400), (2_200, 33_000)
_SHORT = 19
_NUM_SEQUENCES = 3
_TENTATIVE = 5  # tokens

Step = list[tuple[int, int, int]]  # a sequence, its first new position, and how many it has; decodes come first


def layers_of_each_kind(architecture: Architecture) -> dict[str, Layer]:
    """The middle one of each, since checkpoints often store their first and last layers in another form."""
    kinds: dict[Layer, list[str]] = {}
    for name, layer in architecture.layers.items():
        kinds.setdefault(layer, []).append(name)
    return {names[len(names) // 2]: layer for layer, names in kinds.items()}


class LayerCheck:
    """Sequence 0 is a prompt from its start. Sequence 1 has a long context of made-up keys, and 2 is short."""

    def __init__(
        self, parts: Parts, limits: Limits, on_progress: Callable[[], None], has_visible_ends: bool = False
    ) -> None:
        self._parts = parts
        self._device = parts.weights.device
        self._block_size = limits.block_size
        self._on_progress = on_progress
        self._has_visible_ends = has_visible_ends
        prompt, context = _CPU_SIZES if self._device.type == "cpu" else _CARD_SIZES
        self.context = min(context, limits.max_model_len)
        self._prompt = max(1, min(prompt, limits.max_num_batched_tokens, self.context - 2))
        self._past = max(0, self.context - _SHORT - 2)
        self._table_width = pages_for(limits.max_model_len, limits.block_size)  # kernels are compiled for it
        positions = self.context + _SHORT + 3
        self._tables = {rope: rotation_table(rope, positions).to(self._device) for rope in parts.architecture.ropes}

    def errors(self, kernels: Kernels) -> dict[str, float]:
        """By operation. Raises a `KernelError` if one of `kernels` raises."""
        backend = ComparingBackend(kernels)
        parts = replace(self._parts, kernels=backend.kernels)
        for name, layer in layers_of_each_kind(parts.architecture).items():
            loaded = load_layer(parts, name, layer, self._tables)
            next_norm = norm_after(loaded.ending, parts, Plain([], parts.architecture.hidden_size))
            self._run(layer, loaded, next_norm, backend)
            self._on_progress()
        return backend.errors

    def _steps(self) -> Iterator[Step]:
        prompt, past, end = self._prompt, self._past, self.context
        short = max(1, min(_SHORT, end - past - 2))
        yield [(0, 0, prompt)]
        if prompt + 2 <= end:
            yield [(0, prompt, 1), (1, past, short), (2, 0, min(3, end - 1))]
            yield [(0, prompt + 1, 1), (1, past + short, 1), (2, min(3, end - 1), 1)]
            yield [(1, past + short + 1, 1)]

    def _run(self, described: Layer, layer: LoadedLayer, next_norm: RMSNorm, backend: ComparingBackend) -> None:
        shape, dtype, size = layer.attention.cache_shape, self._parts.weights.dtype, self._block_size
        generator = torch.Generator(self._device).manual_seed(0)

        def random(*sizes: int) -> Tensor:
            return torch.randn(sizes, generator=generator, device=self._device).to(dtype)

        tables = self._page_tables()
        storage: Any
        if isinstance(shape, CacheShape):
            past = self._past
            cache = backend.allocate_cache(shape, int(tables.max()) + 1, size, self._device)
            if past:
                keys, values = random(2, past, shape.num_kv_heads, shape.head_size)
                if isinstance(mixer := described.mixer, Attention) and mixer.scale:  # real keys are small to match
                    keys *= mixer.head_size**-0.5 / mixer.scale
                backend.write_cache(keys, values, cache, self._batch([(1, 0, past)], tables).slots)
            steps, storage = list(self._steps()), cache
        else:  # a state cannot be made up, as each backend may lay it out in its own way
            steps = [[(row, start - self._past * (row == 1), n) for row, start, n in step] for step in self._steps()]
            storage = States.allocate(shape, _NUM_SEQUENCES + 1, dtype, self._device, _TENTATIVE)
        batches = [self._batch(step, tables) for step in steps]
        if isinstance(shape, CacheShape) and len(steps) > 1:
            batches.append(self._wide_decodes(tables))
        if self._has_visible_ends:
            batches.append(self._with_an_image(batches[0]))
        for batch in batches:
            residual = random(len(batch.positions), self._parts.architecture.hidden_size)
            update = layer.attention.forward(layer.attention_norm.forward(residual), batch, storage)
            update = layer.mlp.forward(layer.mlp_norm.add_and_forward(update, residual), None)
            if layer.ending:
                next_norm.add_and_forward(update, residual)
        if isinstance(layer.attention, GatedDeltaNet):
            x = layer.attention_norm.forward(random(_TENTATIVE + 2, self._parts.architecture.hidden_size))
            self._roll_back(layer.attention, x, storage, tables)

    def _roll_back(self, layer: GatedDeltaNet, x: Tensor, states: States, tables: Tensor) -> None:
        """Sequence 0 keeps all but one of its tentative tokens, and leaves a snapshot to sequence 2. Both decode."""
        width = min(_TENTATIVE, self.context - 1)
        batch = replace(self._batch([(0, 1, width)], tables), num_decodes=1, decode_width=width, is_tentative=True)
        layer.forward(x[:width], batch, states)
        later = self._batch([(0, 1, 1), (2, 1, 1)], tables)
        slot, save_slot = later.require_state_slots().split(1)
        count, save_count = torch.tensor([[max(1, width - 1)], [1]], device=self._device)
        layer.accept_tokens(states, Accepted(width, slot, count, save_slot, save_count))
        layer.forward(x[-2:], later, states)

    def _wide_decodes(self, tables: Tensor) -> Batch:
        """Sequences 0 and 1 take their last tokens again, as they do where drafts were rejected."""
        width = min(_TENTATIVE, self._prompt + 2)
        step = [(0, self._prompt + 2 - width, width), (1, self.context - width, width)]
        return replace(self._batch(step, tables), num_decodes=len(step), decode_width=width)

    def _with_an_image(self, prompt: Batch) -> Batch:
        """In the second quarter of sequence 0."""
        ends, start, stop = prompt.positions + 1, self._prompt // 4, self._prompt // 2
        ends[start:stop] = stop
        return replace(prompt, visible_ends=ends, scratch={})

    def _page_tables(self) -> Tensor:
        """On the host. The pages are shuffled, and page 0 stays the spare."""
        lengths = self._prompt + 2, self.context, 4
        counts = [min(pages_for(length, self._block_size), self._table_width) for length in lengths]
        pages = 1 + torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0))
        tables = torch.zeros(_NUM_SEQUENCES, self._table_width, dtype=torch.int64)
        for table, own in zip(tables, pages.split(counts), strict=True):
            table[: len(own)] = own
        return tables

    def _batch(self, step: Step, tables: Tensor) -> Batch:
        rows, starts, counts = torch.tensor(step).T
        positions = torch.cat([torch.arange(start, start + count) for _, start, count in step])
        pages = tables[rows.repeat_interleave(counts), positions // self._block_size]
        device = self._device
        return Batch(
            positions=positions.to(device),
            slots=(pages * self._block_size + positions % self._block_size).to(device),
            page_tables=tables[rows].to(device, torch.int32),
            query_starts=torch.tensor([0, *counts.tolist()]).cumsum(0).to(device, torch.int32),
            context_lens=(starts + counts).to(device, torch.int32),
            num_decodes=int((counts == 1).cumprod(0).sum()),
            host_query_lens=counts.tolist(),
            host_context_lens=(starts + counts).tolist(),
            state_slots=(1 + rows).to(device),
        )
