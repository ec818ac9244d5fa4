"""The tensors of a block, as parts of those in a checkpoint."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

EMBEDDING, HEAD, FINAL_NORM = "model.embed_tokens", "lm_head", "model.norm"
LORA_RANK_UNIT = 8  # the kernels take multiples of this, so a slot is padded to one


@dataclass(frozen=True)
class Slice:
    """Some rows, or some columns, of the tensor that has this name and this whole shape. None takes all."""

    name: str
    shape: tuple[int, ...]
    rows: range | None = None
    columns: range | None = None
    output_factor: float = 1.0  # a power of two that multiplies it as it loads, and its bias too
    input_factor: float = 1.0  # likewise, but not its bias

    @property
    def factor(self) -> float:
        return self.output_factor * self.input_factor

    @property
    def spans(self) -> tuple[range, ...]:
        wanted = (self.rows, self.columns, *[None] * len(self.shape))
        return tuple(range(size) if span is None else span for size, span in zip(self.shape, wanted, strict=False))

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def bias(self) -> "Slice":
        return replace(self, name=f"{self.module}.bias", shape=self.shape[:1], columns=None, input_factor=1.0)

    def of_expert(self, experts: str, index: int) -> "Slice":
        return replace(self, name=f"{experts}.{index}.{self.name}")


class Matmul(NamedTuple):
    """Slices of one input's projections, one below the other. They may be quantized, and adapters may change them."""

    slices: list[Slice]
    has_bias: bool = False

    @property
    def outputs(self) -> dict[str, list[range]]:
        """The rows of each module."""
        modules = dict.fromkeys(part.module for part in self.slices)
        return {module: [part.spans[0] for part in self.slices if part.module == module] for module in modules}

    @property
    def height(self) -> int:
        return sum(len(part.spans[0]) for part in self.slices)


class Plain(NamedTuple):
    """Slices one below the other, and then rows of zeros. It is never quantized."""

    slices: list[Slice]
    zero_rows: int = 0
    is_float32: bool = False  # otherwise it has the model's dtype

    @property
    def num_elements(self) -> int:
        row = math.prod(self.slices[0].shape[1:]) if self.slices else 1
        return row * (sum(len(part.spans[0]) for part in self.slices) + self.zero_rows)


class Stack(NamedTuple):
    """Routed experts, with `span` of each one's width. The checkpoint's own tensors tell how it stores them."""

    name: str
    num_experts: int
    hidden_size: int
    width: int
    span: range
    per_token: int = 1
    has_gate_up_bias: bool = False
    has_down_bias: bool = False  # on one rank only, as the sum over the ranks must hold it once

    @property
    def matrices(self) -> tuple[list[Slice], list[Slice]]:
        """`gate_up` and `down`, by their names inside an expert."""
        shape, span = (self.width, self.hidden_size), self.span
        gate_up = [Slice(f"{module}.weight", shape, rows=span) for module in ("gate_proj", "up_proj")]
        return gate_up, [Slice("down_proj.weight", shape[::-1], columns=span)]

    @property
    def biases(self) -> tuple[list[Slice], list[Slice]]:
        """Likewise. One that this rank does not have is empty."""
        gate_up, down = ([part.bias for part in slices] for slices in self.matrices)
        return gate_up if self.has_gate_up_bias else [], down if self.has_down_bias else []


class Tensors(NamedTuple):
    matmuls: Sequence[Matmul]  # from the hidden state, and then back to it
    plain: Mapping[str, Plain] = {}
    stacks: Sequence[Stack] = ()


def row_slices(tail: tuple[int, ...], *parts: tuple[str, int, range]) -> list[Slice]:
    """Each part is a tensor's name, a number of rows and a span of them. Parts of one name are fused in that order."""
    slices = []
    for index, (name, _, span) in enumerate(parts):
        before, whole = (sum(rows for other, rows, _ in some if other == name) for some in (parts[:index], parts))
        slices.append(Slice(name, (whole, *tail), range(before + span.start, before + span.stop)))
    return slices


def padded_lora_rank(rank: int) -> int:
    return -(-rank // LORA_RANK_UNIT) * LORA_RANK_UNIT


def vector(name: str, size: int) -> Plain:
    return Plain([Slice(f"{name}.weight", (size,))])
