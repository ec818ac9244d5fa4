"""The calls by which each operation is judged: those of one decode, of a batch of them, and of a prompt."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVarTuple

import torch
from torch import Tensor

from xpuray_kernels.autotune.trial.quantized import random_weight
from xpuray_kernels.autotune.trial.records import AttentionShapes, Shapes
from xpuray_kernels.backends.reference import ReferenceBackend
from xpuray_kernels.ops.candidates import MAX_CANDIDATES, Place
from xpuray_kernels.ops.delta import Accepted, DeltaShape, DeltaWeights, States
from xpuray_kernels.ops.encoder import Spans
from xpuray_kernels.ops.experts import Experts
from xpuray_kernels.ops.interface import Backend, Batch, CacheShape, Kernels, SamplingInputs
from xpuray_kernels.ops.lora import BASE_SLOT, LoraWeights, Routing, decode_routing, encode_routing, find_segments
from xpuray_kernels.ops.quantized import Matrix

_EPS = 1e-5
_MOST_OUTPUTS = 8192  # enough to fill a card, and the reference needs seconds for a whole large layer
_FEW_TOKENS = 4  # a few agents' decodes, which have tiles of their own
_DRAFT_WIDTH, _BLOCK_WIDTH = 5, 16  # tokens of a decode that checks drafts, and of one that drafts a block at once
_WIDEST_TILE = 256  # a matrix that is cut down keeps its ragged edge
# The reference holds its copy in float32, and a whole layer of that would take gigabytes.
_MOST_ELEMENTS = 1 << 26
_WIDTH_UNIT = 128
_ROW_ALIGNMENT = 16
_TIGHT_CAP = 2.0
_Arguments = TypeVarTuple("_Arguments")


@dataclass(frozen=True)
class Case:
    name: str
    call: Callable[[], tuple[Tensor, ...]]  # the first call's results are compared, and later calls are timed
    is_timed: bool = True


class Cases:
    """A method for each operation. At any `dtype` the inputs are the same: random ones that the model's can hold."""

    def __init__(self, backend: Backend, shapes: Shapes, device: torch.device, dtype: torch.dtype) -> None:
        self.kernels = Kernels.all_from(backend, ReferenceBackend(device))
        self.shapes = shapes
        self.device = device
        self.dtype = dtype
        self.generator = torch.Generator(device).manual_seed(0)
        self.prompt, self.context = (64, 200) if device.type == "cpu" else (1024, 2500)
        self.row_counts = {"one": 1, "batch": 16, "prompt": self.prompt}

    def random(self, *size: int) -> Tensor:
        values = torch.randn(size, generator=self.generator, device=self.device)
        return values.to(getattr(torch, self.shapes.dtype)).to(self.dtype)

    def norm(self) -> Iterator[Case]:
        backend, size = self.kernels.norm, self.shapes.hidden_size
        weight = self.random(size)

        def add_and_norm(x: Tensor, residual: Tensor) -> tuple[Tensor, ...]:
            return backend.add_rms_norm(x, residual, weight, _EPS), residual

        for name, rows in self.row_counts.items():
            yield Case(name, partial(add_and_norm, self.random(rows, size), self.random(rows, size)))
        yield Case("plain", _one(backend.rms_norm, self.random(3, size), weight, _EPS), False)
        for kind in self._distinct_heads():
            (query, key, _), weights = self._qkv(kind, 3), (self.random(kind.head_size), self.random(kind.head_size))
            yield Case("heads", partial(backend.norm_query_and_key, query, key, *weights, _EPS), False)
        if self.shapes.has_sandwich_norms:
            yield from self._sandwich_cases()

    def activation(self) -> Iterator[Case]:
        shapes, backend = self.shapes, self.kernels.activation
        activate = backend.gated_gelu if shapes.activation == "gelu_tanh" else backend.gated_silu
        for name, rows in self.row_counts.items():
            yield Case(name, _one(activate, self.random(rows, 2 * shapes.mlp_width)))
        if cap := shapes.logit_cap:
            yield Case("soft cap", _one(backend.soft_cap, cap * self.random(3, shapes.vocab_size), cap), False)

    def rope(self) -> Iterator[Case]:
        def rotate(query: Tensor, key: Tensor, positions: Tensor, cos_sin: Tensor) -> tuple[Tensor, ...]:
            size = cos_sin.shape[1]
            self.kernels.rope.rope(query[..., :size], key[..., :size], positions, cos_sin)
            return query, key

        for kind in self._distinct_heads():
            # The hybrid models turn a quarter of each head, which some backends can do only on a copy.
            cos_sin = self._rotations(max(2, kind.head_size // 8 * 2) if self.shapes.delta else kind.head_size)
            for name, rows in self.row_counts.items():
                query, key, _ = self._qkv(kind, rows)
                yield Case(name, partial(rotate, query, key, torch.arange(7, 7 + rows, device=self.device), cos_sin))

    def attention(self) -> Iterator[Case]:
        context, prompt = self.context, self.prompt
        steps = {  # new tokens and context of each sequence
            "one": [(1, context)],
            "batch": [(1, 1 + index * context // 32) for index in range(16)],
            "prompt": [(1, 70), (prompt, context), (5, 5)],
        }
        crossing = (context - 2) // 64 * 64 + 2  # so that the new tokens lie in two pages
        drafts, block = ([(width, crossing), (width, width)] for width in (_DRAFT_WIDTH, _BLOCK_WIDTH))
        for kind in self.shapes.attention_kinds:
            for name, step in steps.items():
                yield self._attention_case(name, step, kind)
            yield self._attention_case("drafts", drafts, kind, _DRAFT_WIDTH)
            if kind.has_visible_ends:
                yield self._attention_case("image", steps["prompt"], kind)
        for window in self.shapes.block_windows:
            kind = AttentionShapes(self.shapes.num_heads, self.shapes.num_kv_heads, self.shapes.head_size, window)
            yield self._attention_case("block", block, kind, _BLOCK_WIDTH, is_causal=False)

    def linear(self) -> Iterator[Case]:
        shapes, backend = self.shapes, self.kernels.linear
        qkv = (shapes.num_heads + 2 * shapes.num_kv_heads) * shapes.head_size
        sizes = [(qkv, shapes.hidden_size), (2 * shapes.mlp_width, shapes.hidden_size)]
        sizes += [(shapes.hidden_size, shapes.num_heads * shapes.head_size), (shapes.hidden_size, shapes.mlp_width)]
        # Checkpoints hold 16-bit weights, which is what a backend may count on when it packs them.
        weights = [(self.random(*size) / 32).bfloat16().half().to(self.dtype) for size in sizes]
        biases = [self.random(qkv), None, None, None]
        packed = [backend.pack_weight(weight, bias) for weight, bias in zip(weights, biases, strict=True)]

        def multiply(inputs: list[Tensor]) -> tuple[Tensor, ...]:
            return tuple(backend.linear(x, weight) for x, weight in zip(inputs, packed, strict=True))

        for name, rows in self.row_counts.items():
            yield Case(name, partial(multiply, [self.random(rows, inputs) for _, inputs in sizes]))

    def lora(self) -> Iterator[Case]:
        shapes, rank, backend = self.shapes, self.shapes.lora_rank, self.kernels.lora
        queries, keys = shapes.num_heads * shapes.head_size, shapes.num_kv_heads * shapes.head_size
        hidden, mlp = shapes.hidden_size, shapes.mlp_width
        stacks = []
        for inputs, *widths in ((hidden, queries, keys, keys), (queries, hidden), (hidden, mlp, mlp), (mlp, hidden)):
            stacks.append(stack := LoraWeights.zeros(4, rank, inputs, widths, self.dtype, self.device))
            for factor in (stack.a, *stack.b):
                factor[BASE_SLOT + 1 :] = self.random(*factor[BASE_SLOT + 1 :].shape) / 16

        def update(tensors: list[tuple[Tensor, Tensor]], routing: Routing) -> tuple[Tensor, ...]:
            for (x, output), stack in zip(tensors, stacks, strict=True):
                backend.lora_expand(backend.lora_shrink(x, stack, routing), stack, routing, output)
            return tuple(output for _, output in tensors)

        steps = {  # the slot and the new tokens of each sequence
            "one": ([3], [1]),
            "batch": (sorted([0, 1, 2, 3] * 4), [1] * 16),
            "prompt": ([1, 3, 0, 2], [1, self.prompt, 5, 7]),
        }
        for name, (slots, counts) in steps.items():
            segments, rows = find_segments(slots, counts), sum(counts)
            encoded = torch.from_numpy(encode_routing(segments)).to(self.device)
            is_replayed = shapes.graphs and name != "prompt"
            routing = decode_routing(encoded, rows, None if is_replayed else segments, counts.count(1))
            sizes = [(stack.a.shape[2], sum(b.shape[1] for b in stack.b)) for stack in stacks]
            tensors = [(self.random(rows, inputs), self.random(rows, outputs)) for inputs, outputs in sizes]
            yield Case(name, partial(update, tensors, routing))

        (x, _), stack, output = tensors[0], stacks[0], self.random(rows, queries + 2 * keys)

        def update_joined() -> tuple[Tensor, ...]:
            if not backend.joins_lora:
                backend.lora_expand(backend.lora_shrink(x, stack, routing), stack, routing, output)
                return (output,)
            products = torch.cat((output, x @ stack.a[BASE_SLOT + 1 :].flatten(0, 1).T), dim=1)
            backend.lora_expand_joined(products, stack, routing)
            return (products[:, : output.shape[1]],)

        yield Case("joined", update_joined, False)

    def quantized(self) -> Iterator[Case]:
        shapes, backend = self.shapes, self.kernels.quantized
        assert shapes.weight_format is not None
        hidden, queries = shapes.hidden_size, shapes.num_heads * shapes.head_size
        sizes = [(queries + 2 * shapes.num_kv_heads * shapes.head_size, hidden), (hidden, queries)]
        if shapes.mlp_width:
            sizes += [(2 * shapes.mlp_width, hidden), (hidden, shapes.mlp_width)]
        formats, packed = [shapes.weight_format] * len(sizes) + [*shapes.other_formats], []
        sizes += [(hidden, hidden)] * len(shapes.other_formats)
        for index, (outputs, inputs) in enumerate(sizes):
            rows = min(outputs, _MOST_OUTPUTS + outputs % _WIDEST_TILE)
            weight = random_weight(self.generator, self.shapes.dtype, formats[index], rows, inputs)
            packed.append(backend.pack_quantized(weight, None if index else self.random(rows)))

        def multiply(inputs: list[Tensor]) -> tuple[Tensor, ...]:
            return tuple(backend.quantized_linear(x, weight) for x, weight in zip(inputs, packed, strict=True))

        for name, rows in (self.row_counts | {"few": _FEW_TOKENS}).items():
            yield Case(name, partial(multiply, [self.random(rows, inputs) for _, inputs in sizes]))

    def experts(self) -> Iterator[Case]:
        shapes, backend, hidden = self.shapes.experts, self.kernels.experts, self.shapes.hidden_size
        assert shapes is not None
        count = min(shapes.count, max(shapes.per_token + 1, _MOST_ELEMENTS // (3 * hidden * shapes.width)))
        width = min(shapes.width, max(1, _MOST_ELEMENTS // (3 * hidden * count * _WIDTH_UNIT)) * _WIDTH_UNIT)
        gate_up, down = self._stack(count, 2 * width, hidden), self._stack(count, hidden, width)
        # Biases and the limit are so large, and so low, that to leave either out is far beyond the tolerance.
        mixture = Experts(gate_up, down, shapes.per_token, True, shapes.activation, limit=hidden**0.5 / 32)
        if shapes.has_biases:
            first, second = self.random(count, 2 * width) * hidden**0.5, self.random(count, hidden) * width**0.5
            mixture = replace(mixture, gate_up_bias=first / 128, down_bias=second / 128)
        if shapes.has_scales:
            mixture = replace(mixture, expert_scales=torch.linspace(0.5, 2, count, device=self.device))
        packed = backend.pack_experts(mixture)
        for name, rows in self.row_counts.items():
            yield Case(name, _one(backend.mix_experts, self.random(rows, hidden), self.random(rows, count), packed))

    def delta(self) -> Iterator[Case]:
        shape, device = self.shapes.delta, self.device
        assert shape is not None
        rates = torch.logspace(-3, 1, shape.value_heads, device=device)  # from a long memory to almost none
        conv, norm = self.random(shape.conv_width, shape.channels) / 2, self.random(shape.value_size)
        weights = DeltaWeights(shape, conv, rates, self.random(shape.value_heads).float(), norm, 1e-6)
        steps = {  # new tokens and context of each sequence
            "one": [(1, self.context)],
            "batch": [(1, 1 + index) for index in range(self.row_counts["batch"])],
            "prompt": [(1, 70), (self.prompt, self.context), (5, 5)],
        }
        for name, step in steps.items():
            yield self._delta_case(name, weights, step)
        yield self._tentative_case(weights)

    def encoder(self) -> Iterator[Case]:
        """The calls of one layer, each on inputs of its own, so that no error adds to another."""
        shapes, backend = self.shapes, self.kernels.encoder
        hidden, kind = shapes.hidden_size, shapes.attention_kinds[0]
        sizes = [(3 * hidden, hidden), (shapes.mlp_width, hidden), (hidden, shapes.mlp_width)]
        weights = [self.random(*size) / 32 for size in sizes]
        weights[1] = weights[1].bfloat16().half().to(self.dtype)  # some checkpoints hold 16 bits, and some 32
        qkv, up, down = (backend.pack_projection(weight, self.random(len(weight))) for weight in weights)
        norm = self.random(hidden), self.random(hidden), _EPS

        def layer(spans: Spans, x: Tensor, wide: Tensor, heads: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            query, key, value = heads
            return (
                backend.project(x, qkv),
                backend.attend_both_ways(query, key, value, spans, kind.head_size**-0.5),
                backend.project(x, up, shapes.encoder),
                backend.add_layer_norm(backend.project(wide, down), x, *norm),
                backend.add_layer_norm(x + 1, None, *norm),
            )

        for name, lengths in {"query": [12], "prompt": [1, 7, 7, 33, self.prompt, self.context]}.items():
            rows, spans = sum(lengths), Spans.of(lengths, self.device)
            inputs = self.random(rows, hidden), self.random(rows, shapes.mlp_width), self._qkv(kind, rows)
            yield Case(name, partial(layer, spans, *inputs))

    def sample(self) -> Iterator[Case]:
        def column(*values: float, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.tensor(values, dtype=dtype, device=self.device)

        logits, counting = 4 * self.random(4, self.shapes.vocab_size), torch.arange(4, device=self.device)
        filters = column(1, 0.9, 0.9, 1), column(0, 0, 20, 0, dtype=torch.int32), column(0, 0, 0, 0.1)
        inputs = SamplingInputs(column(0.7, 0.7, 1, 1), *filters, counting, counting + 9)
        yield Case("one", _one(self.kernels.sample.sample, logits[:1], None))
        yield Case("batch", _one(self.kernels.sample.sample, logits, inputs))
        if self.shapes.is_sharded:
            yield Case("greedy shard", _one(self._pick_from_shard, logits, None, 2))
            for size in (2, MAX_CANDIDATES):
                yield Case(f"{size} candidates", _one(self._pick_from_shard, logits, inputs, size))

    def _sandwich_cases(self) -> Iterator[Case]:
        backend, size = self.kernels.norm, self.shapes.hidden_size
        x_weight, weight, half = self.random(size), self.random(size), self.random(1).fill_(0.5)

        def norm_twice(x: Tensor, residual: Tensor, scale: Tensor | None) -> tuple[Tensor, ...]:
            return backend.sandwich_norm(x, x_weight, residual, weight, _EPS, scale), residual

        for name, rows in self.row_counts.items():
            for scale in (None, half):
                yield Case(name, partial(norm_twice, self.random(rows, size), self.random(rows, size), scale))
        for kind in self._distinct_heads():
            query, key, value = self._qkv(kind, 3)
            weights = self.random(kind.head_size), self.random(kind.head_size), self.random(kind.head_size)
            yield Case("heads", partial(backend.norm_query_key_and_value, query, key, value, *weights, _EPS), False)

    def _pick_from_shard(self, logits: Tensor, inputs: SamplingInputs | None, size: int) -> Tensor:
        kernels = self.kernels.sample
        tables = (
            kernels.find_candidates(logits, inputs, Place(rank * logits.shape[1], rank, 2), size) for rank in (0, 1)
        )
        return kernels.pick_candidate(torch.add(*tables), inputs)

    def _attention_case(
        self, name: str, step: list[tuple[int, int]], kind: AttentionShapes, decode_width: int = 1,
        is_causal: bool = True,
    ) -> Case:  # fmt: skip
        backend, shapes, device = self.kernels.attention, self.shapes, self.device
        size, width = shapes.block_size, -(-self.context // shapes.block_size)
        shuffled = torch.randperm(len(step) * width, generator=torch.Generator().manual_seed(0))
        tables = (1 + shuffled).view(len(step), width).to(device)
        cache_dtype = torch.float8_e4m3fn if shapes.has_fp8_cache else self.dtype
        shape = CacheShape(kind.num_kv_heads, kind.head_size, cache_dtype)
        cache = backend.allocate_cache(shape, 1 + tables.numel(), size, device)

        def places(spans: list[tuple[int, int]]) -> tuple[Tensor, Tensor]:
            positions = torch.cat([torch.arange(*span) for span in spans]).to(device)
            rows = torch.cat([torch.full([end - start], row) for row, (start, end) in enumerate(spans)]).to(device)
            return positions, tables[rows, positions // size] * size + positions % size

        _, earlier = places([(0, length - count) for count, length in step])
        _, earlier_keys, earlier_values = self._qkv(kind, len(earlier))
        backend.write_cache(earlier_keys, earlier_values, cache, earlier)
        batch = self._batch(step, *places([(length - count, length) for count, length in step]), tables.int())
        if decode_width > 1:
            batch = replace(batch, num_decodes=len(step), decode_width=decode_width, is_causal=is_causal)
        if name == "image":  # the middle half of the longest prompt
            start, end = self.context - 3 * self.prompt // 4, self.context - self.prompt // 4
            is_inside = (batch.positions >= start) & (batch.positions < end)
            is_inside[: batch.num_decodes] = False
            batch = replace(batch, visible_ends=torch.where(is_inside, end, batch.positions + 1))
        query, key, value = self._qkv(kind, len(batch.positions))
        # A key's last bit can move it a whole step in FP8. Turned exactly, it is stored the same by every right
        # backend, so the tolerance need be no wider than without FP8.
        cos_sin = self._rotations(kind.head_size, are_exact=shapes.has_fp8_cache)
        if shapes.has_fp8_cache and name == "prompt":
            value[-1, 0, 0] = 1024  # it must saturate
        window = kind.window and min(kind.window, self.context // 2)
        # Sinks weigh about as much as all the keys, and the cap is near the scores, so that to ignore either shows.
        sinks = self.random(kind.num_heads).round_().add_(5) if kind.has_sinks else None
        soft_cap = kind.soft_cap and min(kind.soft_cap, _TIGHT_CAP)

        def write_and_attend() -> tuple[Tensor, ...]:
            backend.rope_and_write_cache(query, key, value, cos_sin, cache, batch)
            return (backend.attend(query, cache, batch, kind.head_size**-0.5, window, sinks, soft_cap),)

        return Case(name, write_and_attend, is_timed=is_causal and name != "image")

    def _delta_step(self, shape: DeltaShape, step: list[tuple[int, int]]) -> tuple[Tensor, Batch]:
        unused = torch.empty(0, device=self.device)
        state_slots = torch.arange(len(step), device=self.device).flip(0)
        batch = replace(self._batch(step, unused, unused, unused), state_slots=state_slots)
        width = shape.channels + shape.value_heads * (shape.value_size + 2)
        return self.random(sum(batch.host_query_lens), width + -width % _ROW_ALIGNMENT)[:, :width], batch

    def _delta_states(self, shape: DeltaShape, num_slots: int, max_logged: int = 0) -> States:
        states = States.allocate(shape, num_slots, self.dtype, self.device, max_logged)
        for tensor in (states.conv, self.kernels.delta.recurrent_states(states)):
            tensor.copy_(self.random(*tensor.shape))
        return states

    def _tentative_case(self, weights: DeltaWeights) -> Case:
        """Two sequences keep some of their tokens and one leaves a snapshot. Then all three slots decode."""
        backend, shape, width = self.kernels.delta, weights.shape, 5
        states = self._delta_states(shape, 3, 2 * width)
        drafts, batch = self._delta_step(shape, [(width, 70)] * 2)
        batch = replace(batch, num_decodes=2, decode_width=width, is_tentative=True)
        counts, save_slots, save_counts = torch.tensor([[width, 2], [2, 0], [3, 0]], device=self.device)
        accepted = Accepted(width, batch.require_state_slots(), counts, save_slots, save_counts)
        projected, later = self._delta_step(shape, [(1, 71)] * 3)

        def verify_and_go_on() -> tuple[Tensor, ...]:
            output = backend.delta_net(drafts, weights, states, batch)
            backend.accept_tokens(weights, states, accepted)
            decoded = backend.delta_net(projected, weights, states, later)
            return output, decoded, backend.recurrent_states(states).flatten(2)

        return Case("tentative", verify_and_go_on, False)

    def _delta_case(self, name: str, weights: DeltaWeights, step: list[tuple[int, int]]) -> Case:
        states = self._delta_states(weights.shape, len(step))
        recurrent = self.kernels.delta.recurrent_states(states)
        projected, batch = self._delta_step(weights.shape, step)
        is_compared = True

        def advance() -> tuple[Tensor, ...]:
            nonlocal is_compared
            output = self.kernels.delta.delta_net(projected, weights, states, batch)
            if not is_compared:  # in some layouts, to flatten the states is to copy them, which must not be timed
                return (output,)
            is_compared = False
            results = output, recurrent.flatten(2), states.conv.flatten(1)
            return tuple(result for result in results if result.numel())

        return Case(name, advance)

    def _batch(self, step: list[tuple[int, int]], positions: Tensor, slots: Tensor, tables: Tensor) -> Batch:
        counts, lengths = [count for count, _ in step], [length for _, length in step]
        starts = torch.tensor([0, *counts]).cumsum(0).to(self.device, torch.int32)
        context_lens = torch.tensor(lengths, dtype=torch.int32, device=self.device)
        return Batch(positions, slots, tables, starts, context_lens, counts.count(1), counts, lengths)

    def _stack(self, *size: int) -> Matrix:
        assert self.shapes.experts is not None
        if weight_format := self.shapes.experts.weight_format or self.shapes.weight_format:
            return random_weight(self.generator, self.shapes.dtype, weight_format, *size)
        return self.random(*size).div_(32)

    def _distinct_heads(self) -> Iterable[AttentionShapes]:
        kinds = self.shapes.attention_kinds
        return dict.fromkeys(AttentionShapes(each.num_heads, each.num_kv_heads, each.head_size) for each in kinds)

    def _qkv(self, kind: AttentionShapes, rows: int) -> tuple[Tensor, ...]:
        """Views of one tensor, as the fused projection gives them."""
        heads = kind.num_heads, kind.num_kv_heads, kind.num_kv_heads
        return self.random(rows, sum(heads), kind.head_size).split_with_sizes(heads, 1)

    def _rotations(self, size: int, *, are_exact: bool = False) -> Tensor:
        angles = 6 * torch.rand(self.context, size // 2, generator=self.generator, device=self.device)
        if are_exact:
            right_angles = angles.floor() * (torch.pi / 2)
            return torch.cat((right_angles.cos(), right_angles.sin()), dim=1).round()
        return torch.cat((angles.cos(), angles.sin()), dim=1)


CASES: dict[str, Callable[[Cases], Iterator[Case]]] = {
    each.__name__: each
    for each in (
        *(Cases.norm, Cases.activation, Cases.rope, Cases.attention, Cases.linear, Cases.sample),
        *(Cases.lora, Cases.quantized, Cases.experts, Cases.delta, Cases.encoder),
    )
}


def _one(function: Callable[[*_Arguments], Tensor], *arguments: *_Arguments) -> Callable[[], tuple[Tensor, ...]]:
    return lambda: (function(*arguments),)
