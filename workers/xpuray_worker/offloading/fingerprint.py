"""Names all that a page's content depends on, beside what its key covers: the tokens, the adapter and the salt."""

import hashlib
from pathlib import Path

import msgspec

from xpuray_worker.config import EngineConfig
from xpuray_worker.models import Architecture
from xpuray_worker.models.drafters.found import FoundDrafter
from xpuray_worker.models.rope import LongScaling
from xpuray_worker.models.split import Part
from xpuray_worker.offloading.segment import DIGEST_BYTES
from xpuray_worker.protocol.messages import Ready

_SETTINGS = {"model", "revision", "load_format", "hf_overrides", "quantization", "kv_cache_dtype"}
_LAYING_OUT = ("attention", "delta")  # the operations whose backend arranges a page or a state


def describe_content(
    config: EngineConfig,
    folder: Path,
    architecture: Architecture,
    part: Part,
    num_positions: int,
    drafter: FoundDrafter | None,
    ready: Ready,
) -> list[object]:
    """`num_positions` is the length for which the model was loaded."""
    scalings = (rope.scaling for rope in architecture.ropes)
    return [
        config.model_dump(include=_SETTINGS),
        _files(folder),
        [part.layers.start, part.layers.stop, part.shard],
        sorted(each.factors(num_positions) for each in scalings if isinstance(each, LongScaling)),
        drafter and [drafter.architecture.method, _files(drafter.folder)],
        drafter and [scheme and scheme.name for scheme in (drafter.scheme, drafter.rounding)],
        [ready.dtype, ready.quantization, ready.capacity.block_size],
        [ready.kernels.get(operation) for operation in _LAYING_OUT],
    ]


def fingerprint(*facts: object) -> bytes:
    return hashlib.blake2b(msgspec.json.encode(facts, order="deterministic"), digest_size=DIGEST_BYTES).digest()


def _files(folder: Path | None) -> list[tuple[str, int, int]]:
    """Without reading the weights. A file of the hub's resolves to a name that is the hash of its content."""
    named = sorted(path for pattern in ("*.json", "*.safetensors") for path in folder.glob(pattern)) if folder else []
    return [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in named if path.is_file()]
