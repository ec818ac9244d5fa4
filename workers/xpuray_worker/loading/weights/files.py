"""A checkpoint's tensors by their canonical names, each mapped into memory only while it is read.

safetensors' own reader maps a whole file, and parses its header each time. Keeping the files open would keep all that
was read in this process's memory, and opening one for each of 50,000 tensors takes many minutes.
"""

import json
import math
import mmap
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from xpuray_worker.config import ConfigError
from xpuray_worker.loading.checkpoint import canonical_name, tensor_files
from xpuray_worker.models.quantization import Scheme

DTYPES = {
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "I8": torch.int8,
    "U8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
}
FLOAT_TYPES = ("F16", "BF16", "F32", "F64")

_BARE = re.compile(r"^(?=(embed_tokens|layers|norm)\.)")
_FUSED_EXPERTS = re.compile(r"(.+\.experts)\.(gate_up_proj|down_proj)(?:\.weight)?(_scale|_scale_inv)?")
_ALTERNATING_EXPERTS = re.compile(r"(.+\.experts)\.(gate_up_proj|down_proj)(_bias|_blocks|_scales)?")
_ALTERNATING_NAMES = {"": "weight", "_bias": "bias", "_blocks": "weight_packed", "_scales": "weight_scale"}
_SCALE_NAMES = (".scales", ".weight_scale", ".weight_scale_inv")


@dataclass(frozen=True, slots=True)
class Entry:
    path: Path
    stored_name: str
    dtype: str
    shape: tuple[int, ...]
    start: int  # in bytes, from the start of the file
    num_bytes: int
    half: int | None = None  # of scales for a fused gate and up, whose blocks may straddle the two: which is meant
    arrange: Callable[[Tensor], Tensor] | None = None  # views the stored elements as `shape`, if they are not just that

    def __str__(self) -> str:
        return f"{self.stored_name} in {self.path}"

    def map(self) -> Tensor:
        """A view of the file, read when touched and unmapped when dropped."""
        dtype, skipped = DTYPES[self.dtype], self.start % mmap.ALLOCATIONGRANULARITY
        with self.path.open("rb") as file:
            size, offset = skipped + self.num_bytes, self.start - skipped
            window = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY, offset=offset)
        content = torch.frombuffer(window, dtype=torch.uint8, offset=skipped)
        if skipped % dtype.itemsize:  # early writers did not pad the header
            content = content.clone()
        return self.arrange(content.view(dtype)) if self.arrange else content.view(dtype).view(self.shape)

    def scale(self, *, may_be_zero: bool = False) -> float:
        """The one number that it holds."""
        number = float(self.map()) if math.prod(self.shape) == 1 else math.nan
        if not (0 < number < math.inf or (may_be_zero and number == 0)):
            raise ConfigError(f"{self} is not one positive number, as this scale must be. Fetch the checkpoint again.")
        return number


class TensorFiles:
    def __init__(self, folder: Path, *, with_mtp: bool = False, may_be_bare: bool = False) -> None:
        """A decoder that was saved without its head is bare: its names lack the first part."""
        self.folder = folder
        self._entries: dict[str, Entry] = {}
        files = tensor_files(folder, with_mtp=with_mtp)
        # Only gpt-oss has these biases. Its shapes do not show its layout, since its matrices are square.
        alternates = any(name.endswith(".experts.gate_up_proj_bias") for name in files)
        for path in sorted(set(files.values())):
            for entry in _read_header(path):
                if files.get(entry.stored_name) == path and (name := canonical_name(entry.stored_name)):
                    name = _BARE.sub("model.", name) if may_be_bare else name
                    self._entries.update((_unfuse_alternating if alternates else _unfuse)(name, entry))

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def find(self, name: str, dtypes: tuple[str, ...] | None = None, shape: tuple[int, ...] | None = None) -> Entry:
        if name not in self._entries:
            raise ConfigError(
                f"The checkpoint in {self.folder} has no tensor {name}. "
                "Fetch it again, or check that config.json belongs to these weights."
            )
        entry = self._entries[name]
        if dtypes is not None and entry.dtype not in dtypes:
            raise ConfigError(
                f"{entry} is stored as {entry.dtype}, but config.json implies {' or '.join(dtypes)}. "
                "Use the config.json that belongs to these weights, or serve the model's 16-bit checkpoint."
            )
        if shape is not None and entry.shape != shape:
            raise ConfigError(
                f"{entry} has the shape {list(entry.shape)}, but config.json implies {list(shape)}. "
                "Use the config.json that belongs to these weights."
            )
        return entry


def _read_header(path: Path) -> Iterator[Entry]:
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
    header.pop("__metadata__", None)
    for name, fields in header.items():
        start, stop = fields["data_offsets"]
        yield Entry(path, name, fields["dtype"], tuple(fields["shape"]), data_start + start, stop - start)


def _unfuse(name: str, entry: Entry) -> Iterator[tuple[str, Entry]]:
    """Each expert's matrix is one run of bytes in a fused tensor, so it can stand as a tensor of its own."""
    fused = _FUSED_EXPERTS.fullmatch(name)
    if not (fused and entry.shape and entry.num_bytes) or (not fused[3] and len(entry.shape) != 3):
        yield name, entry
        return
    experts, projection, suffix = fused.groups("")
    for expert, whole in enumerate(_each_expert(entry)):
        if projection == "down_proj":
            yield f"{experts}.{expert}.down_proj.weight{suffix}", whole
            continue
        for half, module in enumerate(("gate_proj", "up_proj")):
            yield (
                f"{experts}.{expert}.{module}.weight{suffix}",
                replace(whole, half=half) if suffix else _half(whole, half),
            )


def _unfuse_alternating(name: str, entry: Entry) -> Iterator[tuple[str, Entry]]:
    """gpt-oss alternates the outputs of gate and up. It stores [inputs, outputs], but in MXFP4 [outputs, blocks]."""
    fused = _ALTERNATING_EXPERTS.fullmatch(name)
    if not (fused and entry.num_bytes and len(entry.shape) >= (2 if fused[3] else 3)):
        yield name, entry
        return
    experts, projection, suffix = fused.groups("")
    modules = ("down_proj",) if projection == "down_proj" else ("gate_proj", "up_proj")
    for first, module in enumerate(modules):
        rows = slice(first, None, len(modules))
        arrange = partial(_arrange, shape=entry.shape[1:], is_transposed=not suffix, rows=rows)
        shape = tuple(arrange(torch.empty(entry.shape[1:], device="meta")).shape)
        for expert, whole in enumerate(_each_expert(entry)):
            key = f"{experts}.{expert}.{module}.{_ALTERNATING_NAMES[suffix]}"
            yield key, replace(whole, shape=shape, arrange=arrange)


def _arrange(stored: Tensor, shape: tuple[int, ...], is_transposed: bool, rows: slice) -> Tensor:
    whole = stored.view(shape[0], -1) if len(shape) > 1 else stored
    return (whole.T if is_transposed else whole)[rows]


def _each_expert(entry: Entry) -> Iterator[Entry]:
    size = entry.num_bytes // entry.shape[0]
    for expert in range(entry.shape[0]):
        label = f"Expert {expert}'s part of {entry.stored_name}"
        yield Entry(entry.path, label, entry.dtype, entry.shape[1:], entry.start + expert * size, size)


def _half(entry: Entry, half: int) -> Entry:
    (height, width), size = entry.shape, entry.num_bytes // 2
    if height % 2:
        raise ConfigError(f"{entry} has {height} rows, so it is not a gate and an up half. Fetch the checkpoint again.")
    return replace(entry, shape=(height // 2, width), start=entry.start + half * size, num_bytes=size)


def scale_dtype(scheme: Scheme | None, dtype: torch.dtype, files: TensorFiles | None) -> torch.dtype:
    """The one dtype in which a model holds the scales of its integer weights.

    Stored scales keep their type. Those that are made here fit either 16-bit type, and dummies imitate a method.
    """
    if scheme and files and (stored := _stored_dtypes(files)):
        return DTYPES[stored.pop()] if stored in ({"F16"}, {"BF16"}) else torch.float32
    is_float16 = dtype == torch.float32 or (scheme and scheme.has_float16_scales)
    return torch.float16 if is_float16 else dtype


def _stored_dtypes(files: TensorFiles) -> set[str]:
    def is_fp8(name: str) -> bool:
        weight = f"{name.rpartition('.')[0]}.weight"
        return weight in files and files.find(weight).dtype == "F8_E4M3"

    dtypes = {files.find(name).dtype for name in files if name.endswith(_SCALE_NAMES) and not is_fp8(name)}
    return dtypes.intersection(FLOAT_TYPES)
