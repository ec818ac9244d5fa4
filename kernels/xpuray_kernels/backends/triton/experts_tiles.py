"""Tile sizes of the experts' kernels for each kind of device."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class VectorTile:
    rows: int  # of the result
    columns: int  # summed at a time: of one expert's gate and up, or of all a token's experts' down together
    warps: int
    steps: int = 4  # the most whose loads are in flight together
    unroll: int = 1  # the most turns of the loop over those steps that are unrolled


@dataclass(frozen=True)
class BlockTile:
    tokens: int
    rows: int  # of the weights, gate and up together
    depth: int  # summed at a time
    warps: int
    stages: int = 1
    large_registers: bool = False
    scales_sums: bool = False  # in place of int4 weights, where a step lies in one group: it pays for few tokens


@dataclass(frozen=True)
class WidthTiles:
    """For weights of one width."""

    gate_up: VectorTile
    down: VectorTile
    batch: BlockTile
    prompt: BlockTile
    few_tokens: int = 4  # the most that take the vector kernels
    batch_load: int = 24  # the most pairs for each expert, on average, that take the batch's tile


@dataclass(frozen=True)
class ExpertTiles:
    by_bits: dict[int, WidthTiles]
    fp4: WidthTiles
    wide: BlockTile  # for float32 activations, which no matrix engine multiplies
    denormals: bool = False  # whether float32 multiplies them exactly and at full speed
    has_ptx: bool = False
    large_vectors: bool = False  # Intel only: large registers for the vector kernels that gather or mask their inputs
    sort_pairs: int = 4096
    sort_warps: int = 8
    sum_columns: int = 1024
    sum_warps: int = 4


_CUDA_16 = WidthTiles(
    gate_up=VectorTile(rows=2, columns=1024, warps=4),
    down=VectorTile(rows=2, columns=2048, warps=4),
    batch=BlockTile(tokens=32, rows=64, depth=128, warps=4, stages=3),
    prompt=BlockTile(tokens=128, rows=128, depth=64, warps=8, stages=3),
)
_CUDA = ExpertTiles(
    by_bits={
        4: WidthTiles(
            gate_up=VectorTile(rows=4, columns=1024, warps=1, steps=1),
            down=VectorTile(rows=8, columns=4096, warps=4),
            batch=BlockTile(tokens=16, rows=64, depth=128, warps=4, stages=4, scales_sums=True),
            prompt=BlockTile(tokens=128, rows=128, depth=64, warps=8, stages=3),
            few_tokens=8,
        ),
        8: WidthTiles(
            gate_up=VectorTile(rows=4, columns=1024, warps=2),
            down=VectorTile(rows=2, columns=2048, warps=4),
            batch=BlockTile(tokens=32, rows=128, depth=128, warps=4, stages=3),
            prompt=BlockTile(tokens=128, rows=128, depth=64, warps=8, stages=3),
        ),
        16: _CUDA_16,
        32: _CUDA_16,
    },
    # With one step at a time, 2,880 columns take three steps and not four. The blocks are int4's, and not timed.
    fp4=WidthTiles(
        gate_up=VectorTile(rows=2, columns=1024, warps=1, steps=1, unroll=4),
        down=VectorTile(rows=8, columns=4096, warps=4, steps=1, unroll=4),
        batch=BlockTile(tokens=16, rows=64, depth=128, warps=4, stages=4),
        prompt=BlockTile(tokens=128, rows=128, depth=64, warps=8, stages=3),
        few_tokens=8,
    ),
    wide=BlockTile(tokens=16, rows=64, depth=32, warps=4, stages=2),
    denormals=True,
    has_ptx=True,
)
_SMALL_PROMPT = BlockTile(tokens=64, rows=128, depth=64, warps=4, stages=3)

# Chosen so that nothing spills registers (`make arc`), and not timed.
_BATTLEMAGE_16 = WidthTiles(
    gate_up=VectorTile(rows=2, columns=1024, warps=4, steps=1),
    down=VectorTile(rows=2, columns=2048, warps=8, steps=1),
    batch=BlockTile(tokens=16, rows=64, depth=32, warps=8),
    prompt=BlockTile(tokens=64, rows=128, depth=32, warps=16, large_registers=True),
)
_BATTLEMAGE_PACKED = replace(_BATTLEMAGE_16, gate_up=VectorTile(rows=2, columns=1024, warps=8, steps=1))
_BATTLEMAGE_INT4 = replace(
    _BATTLEMAGE_PACKED,
    # A step reads a whole cache line of each row.
    batch=BlockTile(tokens=16, rows=64, depth=128, warps=8, large_registers=True, scales_sums=True),
    few_tokens=8,
)
# Triton does not use an A770's matrix engines.
_PLAIN_BLOCK = BlockTile(tokens=16, rows=32, depth=32, warps=16, large_registers=True)
_BATTLEMAGE = ExpertTiles(
    by_bits={4: _BATTLEMAGE_INT4, 8: _BATTLEMAGE_PACKED, 16: _BATTLEMAGE_16, 32: _BATTLEMAGE_16},
    fp4=_BATTLEMAGE_INT4,
    wide=_PLAIN_BLOCK,
    large_vectors=True,
    sort_pairs=2048,
    sort_warps=16,
    sum_warps=8,
)

# Small, so that small tests cross the edges of tiles.
_INTERPRETER = WidthTiles(
    gate_up=VectorTile(rows=32, columns=32, warps=1, steps=2),
    down=VectorTile(rows=64, columns=64, warps=1, steps=2, unroll=2),
    batch=BlockTile(tokens=16, rows=64, depth=64, warps=1, scales_sums=True),
    prompt=BlockTile(tokens=32, rows=64, depth=64, warps=1),
    few_tokens=2,
)


def _with_blocks(tiles: ExpertTiles, prompt: BlockTile, batch: BlockTile | None = None) -> ExpertTiles:
    def changed(own: WidthTiles) -> WidthTiles:
        return replace(own, batch=batch or own.batch, prompt=prompt)

    return replace(tiles, by_bits={bits: changed(own) for bits, own in tiles.by_bits.items()}, fp4=changed(tiles.fp4))


TILES = {
    "cuda": _CUDA,
    "cuda-small": _with_blocks(_CUDA, _SMALL_PROMPT),
    "battlemage": _BATTLEMAGE,
    "a770": _with_blocks(_BATTLEMAGE, _PLAIN_BLOCK, _PLAIN_BLOCK),
    "interpreter": ExpertTiles(
        dict.fromkeys((4, 8, 16, 32), _INTERPRETER), _INTERPRETER, _INTERPRETER.batch,
        denormals=True, sort_pairs=128, sum_columns=64,
    ),
}  # fmt: skip
