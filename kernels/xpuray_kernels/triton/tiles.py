"""Tile sizes for each kind of device. `benchmarks/tune_tiles.py` times the alternatives."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class AttentionTile:
    rows: int  # in a decode, the least: a larger group of heads gets more
    keys: int
    warps: int
    stages: int  # the page table takes its share: 5 keeps two tiles of keys in flight


@dataclass(frozen=True)
class Tiles:
    prefill: AttentionTile
    decode: AttentionTile
    # For float32, and for heads over 128: these would overflow registers and shared memory in the tiles above.
    wide_prefill: AttentionTile
    wide_decode: AttentionTile
    decode_programs: int  # contexts are split until a step has about this many programs,
    max_splits: int  # but no further than this
    merge_columns: int = 32
    elements_per_warp: int = 256  # in the kernels that only stream through memory
    max_warps: int = 16
    activation_columns: int = 1024
    rope_heads: int = 8
    write_heads: int = 16
    sample_part: int = 4096  # logits for one program, where a row is shared among many
    sample_tile: int = 8192  # logits at a time, where one program walks a whole row

    def warps(self, elements: int) -> int:
        return max(1, min(self.max_warps, elements // self.elements_per_warp))


_CUDA = Tiles(
    prefill=AttentionTile(rows=256, keys=64, warps=16, stages=5),
    decode=AttentionTile(rows=16, keys=64, warps=4, stages=5),
    wide_prefill=AttentionTile(rows=32, keys=32, warps=8, stages=1),
    wide_decode=AttentionTile(rows=16, keys=32, warps=4, stages=1),
    decode_programs=1056,
    max_splits=16,
)
# Intel's registers hold less for each thread, so tiles are smaller and spread over more warps.
_BATTLEMAGE = Tiles(
    prefill=AttentionTile(rows=64, keys=32, warps=16, stages=2),
    decode=AttentionTile(rows=16, keys=32, warps=8, stages=2),
    wide_prefill=AttentionTile(rows=16, keys=16, warps=8, stages=1),
    wide_decode=AttentionTile(rows=16, keys=16, warps=8, stages=1),
    decode_programs=320,
    max_splits=32,
    sample_part=2048,
    sample_tile=2048,
)

TILES = {
    "cuda": _CUDA,
    "cuda-small": replace(_CUDA, prefill=AttentionTile(rows=64, keys=64, warps=4, stages=2)),
    "battlemage": _BATTLEMAGE,
    "a770": replace(_BATTLEMAGE, prefill=AttentionTile(rows=32, keys=16, warps=8, stages=1), decode_programs=256),
    # Small, so that small tests cross the edges of tiles, splits and parts.
    "interpreter": Tiles(
        prefill=AttentionTile(rows=64, keys=32, warps=1, stages=1),
        decode=AttentionTile(rows=16, keys=32, warps=1, stages=1),
        wide_prefill=AttentionTile(rows=64, keys=32, warps=1, stages=1),
        wide_decode=AttentionTile(rows=16, keys=32, warps=1, stages=1),
        decode_programs=12,
        max_splits=3,
        merge_columns=64,
        write_heads=128,
        sample_part=256,
        sample_tile=256,
    ),
}


def padded(size: int) -> int:
    """The power of two that holds `size`."""
    return 1 << (size - 1).bit_length()


def count_tiles(size: int, tile: int) -> int:
    # Triton's own cdiv costs microseconds on the host.
    return -(-size // tile)
