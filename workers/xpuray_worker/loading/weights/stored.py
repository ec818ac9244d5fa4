"""Weights from a checkpoint. A quantized module's packing, width and groups follow from the tensors that it has."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from xpuray_kernels.ops.quantized import FP4_GROUP_SIZES, Kind
from xpuray_worker.config import ConfigError
from xpuray_worker.loading.packing import MIDPOINTS, Indices, Levels, Piece
from xpuray_worker.loading.weights.files import FLOAT_TYPES, Entry, TensorFiles, scale_dtype
from xpuray_worker.loading.weights.interface import Weights, split_rows
from xpuray_worker.models.quantization import Scheme
from xpuray_worker.models.tensors import Slice

PACKED_NAMES = ("qweight", "weight_packed")
_BITS: dict[Kind, int] = {"int4": 4, "int8": 8}
_ONES = {4: 0x11111111, 8: 0x01010101}
_USUAL_BLOCK = 128
_LEAST_FLOAT16_FACTOR = 2.0**-4  # a usual group's scale, 1e-3, is then still a normal number
# Gives some rows and some columns of a matrix of [outputs, inputs], or of [outputs, groups].
Reader = Callable[[range, range], Tensor]


class CheckpointWeights(Weights):
    def __init__(
        self,
        folder: Path,
        device: torch.device,
        dtype: torch.dtype,
        scheme: Scheme | None = None,
        rounding: Scheme | None = None,
        *,
        with_mtp: bool = False,
        may_be_bare: bool = False,
    ) -> None:
        self._files = TensorFiles(folder, with_mtp=with_mtp, may_be_bare=may_be_bare)
        at_load = scheme if scheme and scheme.at_load else None
        self._scheme: Scheme | None = None if at_load else scheme
        scales = scale_dtype(scheme, dtype, self._files)
        super().__init__(device, dtype, scale_dtype=scales, rounding=rounding or at_load, searches=True)
        has_integers = any({each.kind, *each.kinds} & _BITS.keys() for each in (scheme, rounding) if each)
        if dtype == torch.float16 or (has_integers and scales == torch.float16):
            self.least_factor = _LEAST_FLOAT16_FACTOR

    def largest_of(self, *names: str) -> float | None:
        entries = (self._files.find(name, FLOAT_TYPES) for name in names if name in self._files)
        return next((float(entry.map().max()) for entry in entries if entry.num_bytes), None)

    def stores(self, name: str) -> bool:
        return name in self._files or self._is_quantized(name)

    def _fill(self, target: Tensor, part: Slice) -> None:
        if pieces := self._stored_pieces(part):
            for piece, rows in zip(pieces, target.split([piece.height for piece in pieces]), strict=True):
                rows.copy_(piece.dequantize())
            return
        stored = self._files.find(part.name, FLOAT_TYPES, part.shape).map()
        # Moved first, as a copy that converts would do so on the host.
        target.copy_(stored[tuple(slice(span.start, span.stop) for span in part.spans)].to(self.device))

    def _fill_experts(self, target: Tensor, name: str, experts: range, part: Slice) -> None:
        for expert, matrix in zip(experts, target, strict=True):
            self._fill(matrix, part.of_expert(name, expert))

    def _stored_pieces(self, part: Slice) -> list[Piece]:
        if len(part.shape) != 2 or not self._is_quantized(part.name):
            return []
        if self._scheme is None:
            names = (f"{part.module}.{name}" for name in (*PACKED_NAMES, "weight"))
            entry = next(self._files.find(name) for name in names if name in self._files)
            raise ConfigError(
                f"{entry} is stored as {entry.dtype}, but config.json has no quantization_config that explains it. "
                "Use the config.json that belongs to these weights."
            )
        matrix = StoredMatrix(self._files, part.module, part.shape, self._scheme, self.device)
        return [matrix.piece(*each.spans) for each in split_rows(part)]

    def _rounding_of(self, part: Slice) -> Scheme | None:
        return None if self._scheme and self._is_quantized(part.name) else super()._rounding_of(part)

    def _is_quantized(self, name: str) -> bool:
        module, files = name.removesuffix(".weight"), self._files
        if module == name:
            return False
        is_narrow = name in files and files.find(name).dtype in ("F8_E4M3", "I8", "U8")
        return is_narrow or any(f"{module}.{packed}" in files for packed in PACKED_NAMES)


class StoredMatrix:
    def __init__(
        self, files: TensorFiles, module: str, shape: tuple[int, ...], scheme: Scheme, device: torch.device
    ) -> None:
        self._files, self._module, self._scheme, self._device = files, module, scheme, device
        self._height, self._width = shape
        self._zeros: Reader | None = None
        self._global_scale: Callable[[], float] | None = None
        self._kind: Kind
        self._values: Reader
        self._scales: Reader
        self._groups: Indices
        if self._has("qweight"):
            self._open_gptq_or_awq()
        elif (stored := self._find("weight_packed" if self._has("weight_packed") else "weight")).dtype == "U8":
            self._open_fp4(stored)
        else:
            self._open_by_rows()

    def piece(self, rows: range, columns: range) -> Piece:
        groups = self._groups[columns.start : columns.stop]
        needed = range(int(groups.min()), int(groups.max()) + 1)

        def read() -> Levels:
            zeros = self._zeros(rows, needed) if self._zeros else None
            values = self._values(rows, columns)
            row_scales = None
            if self._global_scale:
                row_scales = values.new_full((len(rows),), self._global_scale(), dtype=torch.float32)
            return Levels(values, self._scales(rows, needed), zeros, row_scales)

        return Piece(self._kind, len(rows), groups - needed.start, read)

    def _open_gptq_or_awq(self) -> None:
        """Both store [inputs, outputs] in 32-bit words. GPTQ's words run along the inputs, AWQ's along the outputs."""
        words, scales = self._find("qweight", "I32"), self._find("scales", *FLOAT_TYPES)
        is_awq = words.shape == (self._width, _num_words(self._height, "int4"))
        self._kind = "int4" if is_awq else self._kind_of(words, lambda count: (count, self._height))
        bits, num_groups = _BITS[self._kind], scales.shape[0] if scales.shape else 1
        self._find("scales", shape=(num_groups, self._height))
        self._groups = self._read_groups("g_idx", scales, num_groups)
        self._scales = lambda rows, groups: self._fetch(scales.map(), groups, rows).T
        if is_awq:
            self._values = lambda rows, columns: self._unpack(words.map(), columns, rows, 4, is_awq=True).T
        else:
            self._values = lambda rows, columns: self._unpack(words.map().T, rows, columns, bits)
        if self._has("qzeros") or self._scheme.has_zeros:
            zeros = self._find("qzeros", "I32", shape=(num_groups, _num_words(self._height, self._kind)))
            self._zeros = partial(self._read_qzeros, zeros, is_awq)

    def _read_qzeros(self, entry: Entry, is_awq: bool, rows: range, groups: range) -> Tensor:
        bits, words = _BITS[self._kind], entry.map()
        storage = "plain" if is_awq else self._scheme.zero_storage
        # Symmetric zero points are the midpoint in either version, so servers skip them and a wrong label goes unseen.
        if not self._scheme.has_zeros and bool((words.view(torch.uint8) == (0x88 if bits == 4 else 0x80)).all()):
            storage = "plain"
        if storage == "word less ones":
            words = words + _ONES[bits]
        zeros = self._unpack(words, groups, rows, bits, is_awq=is_awq).T
        return (zeros + 1) & (2**bits - 1) if storage == "less one" else zeros

    def _open_fp4(self, stored: Entry) -> None:
        """All writers store [outputs, inputs / 2], and a byte for each group, whose type tells the format."""
        self._kind = "mxfp4" if self._find("weight_scale", "U8", "F8_E4M3").dtype == "U8" else "nvfp4"
        size = FP4_GROUP_SIZES[self._kind]
        scales = self._find("weight_scale", shape=(self._height, -(-self._width // size)))
        self._find("weight_packed" if self._has("weight_packed") else "weight", shape=(self._height, self._width // 2))
        self._groups = np.arange(self._width) // size
        self._scales = lambda rows, groups: self._fetch(scales.map().view(torch.uint8), rows, groups)
        self._values = lambda rows, columns: self._unpack(stored.map(), rows, columns, 4)
        if self._kind == "nvfp4":  # compressed-tensors divides by it, and ModelOpt multiplies
            divides = self._has("weight_packed")
            entry = self._find("weight_global_scale" if divides else "weight_scale_2", *FLOAT_TYPES)
            self._global_scale = lambda: 1 / entry.scale() if divides else entry.scale(may_be_zero=True)

    def _open_by_rows(self) -> None:
        """compressed-tensors and FP8 store [outputs, inputs], and a grid of scales over it."""
        if self._has("weight_packed"):
            words = self._find("weight_packed", "I32")
            self._kind = self._kind_of(words, lambda count: (self._height, count))
            self._values = lambda rows, columns: self._unpack(words.map(), rows, columns, _BITS[self._kind])
        else:
            stored = self._find("weight", shape=(self._height, self._width))
            self._kind = "fp8" if stored.dtype == "F8_E4M3" else self._unpacked_kind(stored)
            self._values = lambda rows, columns: self._unsigned(
                self._fetch(stored.map().view(torch.uint8), rows, columns)
            )
        scales = self._find("weight_scale_inv" if self._has("weight_scale_inv") else "weight_scale", *FLOAT_TYPES)
        num_rows, num_groups = (*scales.shape, 1, 1)[:2]
        self._groups = self._read_groups("weight_g_idx", scales, num_groups)
        self._scales = self._grid(scales, num_rows, num_groups)
        if self._kind == "fp8" or not self._has("weight_zero_point"):
            return
        zeros = self._find("weight_zero_point", "I32", "I8")
        if zeros.dtype == "I32":
            self._find("weight_zero_point", shape=(_num_words(self._height, self._kind), num_groups))
            self._zeros = lambda rows, groups: self._unpack(zeros.map().T, groups, rows, _BITS[self._kind]).T
        else:
            signed = self._grid(self._find("weight_zero_point", shape=scales.shape), num_rows, num_groups)
            self._zeros = lambda rows, groups: self._unsigned(signed(rows, groups).view(torch.uint8))

    def _unpacked_kind(self, stored: Entry) -> Kind:
        """Unpacked 4-bit weights are stored as int8."""
        if "int4" not in self._scheme.kinds:
            return "int8"
        entries = [stored, self._find("weight_zero_point", "I8")] if self._has("weight_zero_point") else [stored]
        extremes = [int(extreme) for entry in entries for extreme in entry.map().aminmax()]
        return "int4" if all(-8 <= extreme < 8 for extreme in extremes) else "int8"

    def _grid(self, entry: Entry, num_rows: int, num_groups: int) -> Reader:
        height = self._height if entry.half is None else 2 * self._height
        first = (entry.half or 0) * self._height
        sizes = self._scheme.block_heights or frozenset({_USUAL_BLOCK})
        if entry.half is not None and num_rows == 2 and not self._scheme.block_heights:
            sizes = frozenset({self._height})
        step = 1 if num_rows == height else _run_length(entry, height, num_rows, sizes)
        if len(entry.shape) > 2:
            raise _misfit(entry)

        def read(rows: range, groups: range) -> Tensor:
            grid = entry.map().view(num_rows, num_groups)[:, groups.start : groups.stop]
            return grid[torch.arange(first + rows.start, first + rows.stop) // step].to(self._device)

        return read

    def _read_groups(self, name: str, scales: Entry, num_groups: int) -> Indices:
        if self._has(name):
            entry = self._find(name, "I32", "I64", shape=(self._width,))
            groups: Indices = entry.map().numpy().astype(np.int64)
            # Where there is no act-order, some writers leave it filled with 0 or -1.
            if groups.max() > 0:
                if groups.min() < 0 or groups.max() >= num_groups:
                    raise ConfigError(f"{entry} names groups that have no scale. Fetch the checkpoint again.")
                return groups
        sizes = self._scheme.group_sizes
        if self._kind == "fp8" and "fp8" not in self._scheme.kinds:  # FP8 blocks, spliced into another checkpoint
            sizes = frozenset({_USUAL_BLOCK})
        return np.arange(self._width) // _run_length(scales, self._width, num_groups, sizes)

    def _kind_of(self, words: Entry, shape_of: Callable[[int], tuple[int, int]]) -> Kind:
        for kind in _BITS:
            if words.shape == shape_of(_num_words(self._width, kind)):
                return kind
        raise ConfigError(
            f"{words} has the shape {list(words.shape)}, which is not a matrix of {[self._height, self._width]} in 4 "
            "or 8 bits. Serve a 4-bit or 8-bit checkpoint, with the config.json that belongs to it."
        )

    def _unpack(self, words: Tensor, rows: range, columns: range, bits: int, *, is_awq: bool = False) -> Tensor:
        """Of a matrix whose rows are packed into words, the first number in the lowest bits."""
        per_word = 8 * words.itemsize // bits
        first, skipped = divmod(columns.start, per_word)
        fetched = self._fetch(words, rows, range(first, -(-columns.stop // per_word)))
        numbers = fetched.clone(memory_format=torch.contiguous_format).view(torch.uint8)
        if bits == 4:
            numbers = torch.stack((numbers & 15, numbers >> 4), dim=-1)
        if is_awq:  # a word holds its four even columns, and then the odd ones
            numbers = numbers.view(-1, 2, 4).transpose(1, 2)
        return numbers.reshape(len(rows), -1)[:, skipped : skipped + len(columns)]

    def _unsigned(self, stored: Tensor) -> Tensor:
        return stored if self._kind == "fp8" else stored + MIDPOINTS[self._kind]

    def _fetch(self, stored: Tensor, rows: range, columns: range) -> Tensor:
        return stored[rows.start : rows.stop, columns.start : columns.stop].to(self._device)

    def _has(self, name: str) -> bool:
        return f"{self._module}.{name}" in self._files

    def _find(self, name: str, *dtypes: str, shape: tuple[int, ...] | None = None) -> Entry:
        return self._files.find(f"{self._module}.{name}", dtypes or None, shape)


def _num_words(count: int, kind: Kind) -> int:
    return -(-count * _BITS[kind] // 32)


def _run_length(scales: Entry, length: int, count: int, sizes: frozenset[int]) -> int:
    """The shape alone does not tell: 192 columns in two groups are 96 and 96, or 128 and 64."""
    fitting = [length] if count == 1 else [size for size in sizes if -(-length // size) == count]
    if len(fitting) != 1:
        raise _misfit(scales)
    return fitting[0]


def _misfit(scales: Entry) -> ConfigError:
    return ConfigError(
        f"{scales} has the shape {list(scales.shape)}, which does not follow from the group or block sizes in "
        "config.json. Use the config.json that belongs to these weights."
    )
