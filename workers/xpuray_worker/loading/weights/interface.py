"""What a layer may ask of a source of weights."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from xpuray_kernels.ops.quantized import Matrix
from xpuray_worker.loading.packing import Piece, can_share_columns, common_kind, pack
from xpuray_worker.loading.rounding import rounded_piece
from xpuray_worker.models.quantization import Scheme
from xpuray_worker.models.tensors import Slice, Stack

logger = logging.getLogger(__name__)

ELEMENTS_AT_ONCE = 1 << 25  # bounds the memory that converting takes beside the result


class Weights(ABC):
    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        *,
        scale_dtype: torch.dtype,
        rounding: Scheme | None,
        searches: bool,
    ) -> None:
        """`rounding` is how to quantize what comes in floating point, and `searches` whether to take care over it."""
        self.device = device
        self.dtype = dtype
        self._scale_dtype = scale_dtype
        self._rounding = rounding
        self._searches = searches
        self.least_factor = 2.0**-32  # of a slice: with less, its numbers might lose digits
        self.release_memory: Callable[[], None] = lambda: None  # returns torch's freed blocks to the device

    def load(self, *slices: Slice, zero_rows: int = 0, dtype: torch.dtype | None = None) -> Tensor:
        """A new tensor of the slices, one below the other, and then `zero_rows` of padding. It is never quantized."""
        with self._in_fresh_blocks():
            return self._read(*slices, zero_rows=zero_rows, dtype=dtype or self.dtype)

    def load_matrix(self, *slices: Slice) -> list[Matrix]:
        """The slices, one below the other, in as few matrices as their formats allow."""
        fused: list[tuple[list[Slice], list[Piece]]] = []
        for part in slices:
            pieces = self._pieces(part)
            if not (fused and _can_fuse(fused[-1][1], pieces)):
                fused.append(([], []))
            fused[-1][0].append(part)
            fused[-1][1].extend(pieces)
        return [self._pack([pieces]) if pieces else self.load(*parts) for parts, pieces in fused]

    def load_rounded(self, part: Slice, scheme: Scheme) -> Matrix:
        """Quantized with `scheme`, however it is stored."""
        return self._pack([self._rounded_pieces(part, scheme)])

    def load_experts(self, stack: Stack) -> tuple[Matrix, Matrix]:
        gate_up, down = (self._load_stack(stack.name, stack.num_experts, parts) for parts in stack.matrices)
        return gate_up, down

    def load_expert_biases(self, stack: Stack) -> tuple[Tensor | None, Tensor | None]:
        """Of `gate_up` and of `down`, as [experts, outputs]."""

        def load(parts: list[Slice]) -> Tensor:
            slices = [part.of_expert(stack.name, expert) for expert in range(stack.num_experts) for part in parts]
            return self.load(*slices).view(stack.num_experts, -1)

        gate_up, down = (load(parts) if parts else None for parts in stack.biases)
        return gate_up, down

    def largest_of(self, *names: str) -> float | None:
        """The largest number in the first of these tensors that a file holds."""
        return None

    @abstractmethod
    def stores(self, name: str) -> bool:
        """Whether a file holds this tensor, quantized or not."""

    @abstractmethod
    def _fill(self, target: Tensor, part: Slice) -> None: ...

    @abstractmethod
    def _fill_experts(self, target: Tensor, name: str, experts: range, part: Slice) -> None:
        """The runs of `experts` do not depend on the rank's span."""

    @abstractmethod
    def _stored_pieces(self, part: Slice) -> list[Piece]:
        """Empty unless the tensor is stored quantized."""

    @contextmanager
    def _in_fresh_blocks(self) -> Iterator[None]:
        """Keeps weights, and what layers make from them, out of the blocks that loading has freed.

        On a card, torch would cut a weight from such a block, and could then never give the rest of it to the cache.
        """
        self.release_memory()
        yield
        self.release_memory()

    def _read(self, *slices: Slice, zero_rows: int = 0, dtype: torch.dtype) -> Tensor:
        heights = [len(part.spans[0]) for part in slices]
        width = [len(span) for span in slices[0].spans[1:]]
        stacked = torch.empty(sum(heights) + zero_rows, *width, device=self.device, dtype=dtype)
        *targets, padding = stacked.split([*heights, zero_rows])
        for part, target in zip(slices, targets, strict=True):
            self._fill(target, part)
            if part.factor != 1:
                target *= part.factor
        padding.zero_()
        return stacked

    def _pack(self, matrices: list[list[Piece]], expert_height: int | None = None) -> Matrix:
        with self._in_fresh_blocks():
            return pack(matrices, self.device, self._scale_dtype, expert_height=expert_height)

    def _pieces(self, part: Slice) -> list[Piece]:
        scheme, stored = self._rounding_of(part), Slice(part.name, part.shape, part.rows, part.columns)
        pieces = self._rounded_pieces(stored, scheme) if scheme else self._stored_pieces(stored)
        return [piece.times(part.factor) for piece in pieces]

    def _rounded_pieces(self, part: Slice, scheme: Scheme) -> list[Piece]:
        def read(rows: Slice, columns: range) -> Tensor:
            return self._read(replace(rows, columns=columns), dtype=torch.float32)

        return [self._round(partial(read, rows), len(rows.spans[0]), part, scheme) for rows in split_rows(part)]

    def _load_stack(self, name: str, count: int, parts: list[Slice]) -> Matrix:
        height = sum(len(part.spans[0]) for part in parts)
        runs = _runs(range(count), parts[0].shape)

        def read(experts: range, columns: range) -> Tensor:
            stack = torch.empty(len(experts), height, len(columns), device=self.device, dtype=torch.float32)
            self._fill_stack(stack, name, experts, [replace(part, columns=columns) for part in parts])
            return stack.flatten(0, 1)

        if scheme := self._rounding_of(parts[0].of_expert(name, 0)):
            matrices = [[self._round(partial(read, run), len(run) * height, parts[0], scheme)] for run in runs]
            return self._pack(matrices, height)
        stored = [[self._stored_pieces(part.of_expert(name, expert)) for part in parts] for expert in range(count)]
        matrices = [[piece for pieces in expert for piece in pieces] for expert in stored]
        if all(map(all, stored)) and common_kind([piece for pieces in matrices for piece in pieces]):
            return self._pack(matrices, height)
        if any(matrices):
            logger.warning("The experts of %s share no quantized form, so some are held in %s.", name, self.dtype)
        with self._in_fresh_blocks():
            stack = torch.empty(count, height, len(parts[0].spans[1]), device=self.device, dtype=self.dtype)
            for run in runs:
                self._fill_stack(stack[run.start : run.stop], name, run, parts)
        return stack

    def _fill_stack(self, stack: Tensor, name: str, experts: range, parts: list[Slice]) -> None:
        for part, target in zip(parts, stack.chunk(len(parts), dim=1), strict=True):
            self._fill_experts(target, name, experts, part)

    def _rounding_of(self, part: Slice) -> Scheme | None:
        return self._rounding.of(part.module) if self._rounding else None

    def _round(self, read: Callable[[range], Tensor], height: int, part: Slice, scheme: Scheme) -> Piece:
        width, columns = part.shape[1], part.spans[1]
        return rounded_piece(read, height, width, columns, scheme, searches=self._searches)


def split_rows(part: Slice) -> list[Slice]:
    return [replace(part, rows=rows) for rows in _runs(part.spans[0], part.shape[1:])]


def _runs(span: range, item_shape: tuple[int, ...]) -> list[range]:
    step = max(1, ELEMENTS_AT_ONCE // math.prod(item_shape))
    return [span[first : first + step] for first in range(0, len(span), step)]


def _can_fuse(above: list[Piece], below: list[Piece]) -> bool:
    if not (above and below):
        return not (above or below)
    return above[0].kind == below[0].kind and can_share_columns(above[0], below[0])
