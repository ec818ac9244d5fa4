"""The cards, and what a kernel compiled for one must satisfy. Both environments import this."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    ocloc_device: str
    shared_bytes: int  # for one work group
    strict: bool  # whether tuned launches must use the matrix engines and spill nothing
    properties: dict  # as Triton's driver reports them


_COMMON = {"max_work_group_size": 1024, "max_num_sub_groups": 64, "has_bfloat16_conversions": True}

# The keys are those of the tile tables.
CARDS = {
    "battlemage": Card(
        "bmg",
        128 << 10,
        strict=True,
        properties=_COMMON
        | {
            "sub_group_sizes": [16, 32],
            "has_fp64": True,
            "has_subgroup_matrix_multiply_accumulate": True,
            "has_subgroup_2d_block_io": True,
        },
    ),
    "a770": Card(
        "acm-g10",
        64 << 10,
        strict=False,
        properties=_COMMON
        | {"sub_group_sizes": [8, 16, 32], "has_fp64": False, "has_subgroup_matrix_multiply_accumulate": True},
    ),
}


@dataclass(frozen=True)
class Launch:
    card: str
    kernel: str  # module and function
    arguments: list
    options: dict
    model: str
    tuned: bool  # in 16 bits, at head size 64, 128, 256 or 512
    has_descriptors: bool = False


@dataclass(frozen=True)
class Outcome:
    error: str | None = None
    products: int = 0
    engine_products: int = 0  # those of them that run on the matrix engines
    shared_bytes: int = 0
    spill_bytes: int | None = None  # None without machine code


def violations(launch, outcome):
    card = CARDS[launch.card]
    if outcome.error:
        yield f"does not compile: {outcome.error}"
    if outcome.shared_bytes > card.shared_bytes:
        yield f"needs {outcome.shared_bytes:,} bytes of shared memory, and the card has {card.shared_bytes:,}"
    if card.strict and launch.tuned:
        if outcome.engine_products < outcome.products:
            yield f"runs only {outcome.engine_products} of {outcome.products} products on the matrix engines"
        if outcome.spill_bytes:
            yield f"spills {outcome.spill_bytes:,} bytes"
