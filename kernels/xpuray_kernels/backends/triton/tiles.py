"""Tile sizes for each kind of device. `benchmarks/tune_tiles.py` times the alternatives."""

from dataclasses import dataclass, replace
from functools import partial

import triton

MIN_DOT_SIZE = 16


@dataclass(frozen=True)
class AttentionTile:
    rows: int  # in a decode, the least: a larger group of heads gets more
    keys: int
    warps: int
    stages: int  # the page table takes its share: 5 keeps two tiles of keys in flight
    large_registers: bool = False  # Intel only: 256 registers a thread in place of 128, for half as many threads
    lean: bool = False  # saves registers: a prefill recomputes more, and a decode with more rows gets more warps
    depth: int | None = None  # columns of a head that the scores sum at a time, reading the queries again; None is all
    bulk: bool = False  # a prefill loads its unmasked tiles through descriptors of the whole cache, made on the host
    descriptors: bool = False  # set by the launcher: keys and values are loaded through tensor descriptors
    taller: "AttentionTile | None" = None  # for decodes of several tokens, whose rows this tile does not hold


@dataclass(frozen=True)
class LoraTile:
    columns: int  # of the result
    depth: int  # summed at a time
    warps: int
    stages: int = 1
    parts: int = 1  # the most that a shrink splits its inputs into
    large_registers: bool = False


@dataclass(frozen=True)
class Tiles:
    kind: str  # its key here, and in the tables of the launchers that have their own
    prefill: AttentionTile
    decode: AttentionTile
    # For float32, and for heads over 128 with no tile of their own: these would overflow the tiles above.
    wide_prefill: AttentionTile
    wide_decode: AttentionTile
    encoder: AttentionTile  # for 16-bit heads up to 64; others take `wide_prefill`
    decode_programs: int  # contexts are split until a step has about this many programs,
    max_splits: int  # but no further than this
    short_splits: int = 16  # and past this many,
    split_keys: int = 256  # only where each split gets this many keys
    prefill_programs: int = 132  # that the card runs at once
    long_context: int = 512  # a prompt's attention may be split if it has this many tokens before it
    split_overhead: int = 6  # tiles of keys that take as long as writing and merging a program's partials
    matvec: tuple[int, int, int] = (2, 2048, 4)  # rows, columns, warps
    long_matvec: tuple[int, int, int] = (4, 512, 4)  # for a weight with few rows and many columns
    matvec_results: int = 5120  # the most, tokens times outputs, for which several tokens take the matvec
    narrow_prefill: AttentionTile | None = None  # for heads up to 64, where `prefill` does not suit them
    narrow_decode: AttentionTile | None = None  # likewise
    broad_prefill: AttentionTile | None = None  # for 16-bit heads over 128 and up to 256, in place of the wide tiles
    broad_decode: AttentionTile | None = None  # likewise
    widest_prefill: AttentionTile | None = None  # the same for heads over 256 and up to 512
    widest_decode: AttentionTile | None = None  # likewise
    has_fp8: bool = False  # whether the device converts float8_e4m3fn itself
    shrink: LoraTile = LoraTile(columns=32, depth=128, warps=4, stages=4, parts=4)
    expand: LoraTile = LoraTile(columns=256, depth=16, warps=4)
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


def growing(tile: AttentionTile, *taller: AttentionTile) -> AttentionTile:
    """A decode's tiles, from the fewest rows to the most. Each is one more variant to compile."""
    return replace(tile, taller=growing(*taller)) if taller else tile


_arc_tile = partial(AttentionTile, stages=1, large_registers=True, lean=True)

_CUDA = Tiles(
    kind="cuda",
    prefill=AttentionTile(rows=256, keys=64, warps=16, stages=5),
    decode=growing(
        AttentionTile(rows=16, keys=64, warps=4, stages=5), AttentionTile(rows=64, keys=64, warps=4, stages=5)
    ),
    wide_prefill=AttentionTile(rows=32, keys=32, warps=8, stages=1),
    wide_decode=AttentionTile(rows=16, keys=32, warps=4, stages=1),
    broad_prefill=AttentionTile(rows=128, keys=64, warps=8, stages=3, bulk=True),
    broad_decode=growing(
        AttentionTile(rows=16, keys=64, warps=4, stages=3),
        AttentionTile(rows=32, keys=64, warps=4, stages=3),
        AttentionTile(rows=64, keys=32, warps=4, stages=3),
        AttentionTile(rows=128, keys=32, warps=8, stages=5),
    ),
    widest_prefill=AttentionTile(rows=64, keys=32, warps=8, stages=3),
    # The first has the bytes of the first broad tile, so two programs share a multiprocessor.
    widest_decode=growing(
        AttentionTile(rows=16, keys=32, warps=4, stages=3), AttentionTile(rows=32, keys=32, warps=8, stages=5)
    ),
    encoder=AttentionTile(rows=64, keys=64, warps=4, stages=2),
    has_fp8=True,
    decode_programs=1056,
    max_splits=132,
    split_keys=128,
)
# Chosen so that nothing spills registers (`make arc`), and not timed. On the matrix engines a warp takes 8 rows and a
# whole tile of keys, which at head size 128 is half of the large register file.
_BATTLEMAGE = Tiles(
    kind="battlemage",
    prefill=_arc_tile(rows=128, keys=32, warps=16),
    narrow_prefill=_arc_tile(rows=128, keys=16, warps=16),
    decode=growing(_arc_tile(rows=8, keys=32, warps=8), _arc_tile(rows=64, keys=32, warps=16, depth=64)),
    narrow_decode=growing(_arc_tile(rows=8, keys=16, warps=8), _arc_tile(rows=64, keys=16, warps=8)),
    # At head size 256 no warp could hold a tile, so with `depth` each takes a part of the keys and of the columns.
    broad_prefill=_arc_tile(rows=64, keys=32, warps=16, depth=128),
    broad_decode=growing(
        _arc_tile(rows=8, keys=64, warps=8, depth=128),
        _arc_tile(rows=32, keys=32, warps=16, depth=128),
        _arc_tile(rows=64, keys=32, warps=16, depth=128),
    ),
    widest_prefill=_arc_tile(rows=32, keys=32, warps=16, depth=128),
    widest_decode=growing(
        _arc_tile(rows=16, keys=32, warps=16, depth=128), _arc_tile(rows=32, keys=32, warps=16, depth=64)
    ),
    wide_prefill=_arc_tile(rows=16, keys=16, warps=16),
    wide_decode=growing(_arc_tile(rows=8, keys=16, warps=16), _arc_tile(rows=16, keys=16, warps=16)),
    encoder=_arc_tile(rows=64, keys=16, warps=8),
    decode_programs=320,
    max_splits=160,
    short_splits=32,
    prefill_programs=64,
    matvec=(4, 512, 8),
    long_matvec=(4, 512, 8),
    shrink=LoraTile(columns=32, depth=32, warps=8, parts=8),
    expand=LoraTile(columns=64, depth=16, warps=8),
    elements_per_warp=128,
    max_warps=32,
    sample_part=2048,
    sample_tile=2048,
)
# Triton does not use its matrix engines, and its registers are half as wide.
_A770 = replace(
    _BATTLEMAGE,
    kind="a770",
    prefill=_BATTLEMAGE.wide_prefill,
    narrow_prefill=None,
    decode=_BATTLEMAGE.wide_decode,
    narrow_decode=None,
    broad_prefill=None,
    broad_decode=None,
    widest_prefill=None,
    widest_decode=None,
    encoder=_BATTLEMAGE.wide_prefill,
    decode_programs=256,
    shrink=LoraTile(columns=32, depth=16, warps=16, parts=8, large_registers=True),
    expand=LoraTile(columns=32, depth=16, warps=16, large_registers=True),
)

TILES = {
    "cuda": _CUDA,
    "cuda-small": replace(
        _CUDA,
        kind="cuda-small",
        prefill=AttentionTile(rows=64, keys=64, warps=4, stages=2),
        decode=growing(_CUDA.decode, AttentionTile(rows=64, keys=64, warps=4, stages=2)),
        broad_prefill=None,
        broad_decode=None,
        widest_prefill=AttentionTile(rows=16, keys=32, warps=4, stages=1),
        widest_decode=None,
        has_fp8=False,
    ),
    "battlemage": _BATTLEMAGE,
    "a770": _A770,
    # Small, so that small tests cross the edges of tiles, splits and parts.
    "interpreter": Tiles(
        kind="interpreter",
        prefill=AttentionTile(rows=64, keys=32, warps=1, stages=1),
        decode=growing(AttentionTile(16, keys=32, warps=1, stages=1), AttentionTile(32, keys=32, warps=1, stages=1)),
        wide_prefill=AttentionTile(rows=64, keys=32, warps=1, stages=1),
        wide_decode=AttentionTile(rows=16, keys=32, warps=1, stages=1),
        encoder=AttentionTile(rows=64, keys=32, warps=1, stages=1),
        decode_programs=12,
        max_splits=3,
        short_splits=2,
        split_keys=64,
        prefill_programs=24,
        long_context=160,
        split_overhead=0,
        matvec=(64, 64, 1),
        long_matvec=(64, 4096, 1),
        matvec_results=64,
        shrink=LoraTile(columns=32, depth=64, warps=1, parts=2),
        expand=LoraTile(columns=64, depth=16, warps=1),
        merge_columns=64,
        write_heads=128,
        sample_part=256,
        sample_tile=256,
    ),
}


def register_options(is_large: bool) -> dict[str, str]:
    """Only Intel's Triton has this option, and 3.6 renamed its values."""
    if not is_large:
        return {}
    major, minor = map(int, triton.__version__.split(".")[:2])
    return {"grf_mode": "256" if (major, minor) >= (3, 6) else "large"}


def padded(size: int) -> int:
    """The power of two that holds `size`."""
    return 1 << (size - 1).bit_length()


def count_tiles(size: int, tile: int) -> int:
    # Triton's own cdiv costs microseconds on the host.
    return -(-size // tile)
