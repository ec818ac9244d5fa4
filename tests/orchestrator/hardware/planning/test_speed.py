import math
from dataclasses import replace

import pytest

from benchmarks.shapes import SHAPES
from xpuray.hardware.planning.hardware import PRODUCTS, Rates
from xpuray.hardware.planning.links import LINKS, Interconnect
from xpuray.hardware.planning.speed import Group
from xpuray_worker.config import EngineConfig
from xpuray_worker.models import read_architecture
from xpuray_worker.models.quantization import read_scheme
from xpuray_worker.protocol.messages import Link
from xpuray_worker.scheduling.footprint import footprints
from xpuray_worker.scheduling.splitting import choose_split

B70, H200 = PRODUCTS["B70"].rates, PRODUCTS["H200"].rates
FREE = Link(0, math.inf)
NO_COST = Interconnect(FREE, handoff=FREE)
# The owners ran vLLM and llama.cpp, which overlap nothing.
P2P, HOST = (replace(LINKS[name], overlap=0) for name in ("p2p", "host"))
PUSH = Interconnect(Link(35e-6, 10.6e9), overlap=0)  # hotschmoe's own all-reduce


def group(width=None, tp=1, pp=1, link=P2P, rates=B70, shape="qwen3.5-27b", eager=False):
    architecture = read_architecture(SHAPES[shape] if isinstance(shape, str) else shape)
    config = EngineConfig(model="m", device="xpu", quantization=width, pipeline_parallel_size=pp)
    split = choose_split(config, architecture, [0] * (tp * pp))
    ranks = footprints(config, architecture, read_scheme(None, width), split, 2)
    rates = rates if isinstance(rates, list) else [rates] * len(split)
    return Group(architecture, split, ranks, rates, link, is_int4=width == "sym_int4", is_eager=eager)


def decode(*layout, **more):
    return 1 / group(*layout, **more).decode_s(512)


def first_token_ms(tokens, *layout, **more):
    return 1000 * group(*layout, **more).prefill_s(tokens, 2048)


def prefill(tokens, *layout, **more):
    return 1000 * tokens / first_token_ms(tokens, *layout, **more)


def percent_in_all_reduces(tokens, width, link):
    return 100 * (1 - first_token_ms(tokens, width, 2, link=NO_COST) / first_token_ms(tokens, width, 2, link=link))


# Owners' own figures for Qwen's 27B on B70s: what, the source, their figure, the formula's, and whether that is within
# 30%. The misses stay listed. Only the first eager row was used to fit a constant.
COOKBOOK, PACK = "SergiioB/intel-arc-pro-b70-inference-cookbook", "wu1ff/B70-LLM-Controller"
VLLM, NOTES, LLAMA_CPP = "vllm-project/vllm#54766", "hotschmoe/b70_ai_things", "ggml-org/llama.cpp#26409"
OWNERS = [
    ("int4, one card, tok/s", COOKBOOK, 32.9, lambda: decode("sym_int4"), True),
    ("int4, one card, eager, tok/s", VLLM, 28.5, lambda: decode("sym_int4", eager=True), True),
    ("int4, TP 2, eager, tok/s", VLLM, 17.5, lambda: decode("sym_int4", 2, eager=True), True),
    ("int4, TP 2, tok/s", VLLM, 54, lambda: decode("sym_int4", 2), True),
    ("FP8, TP 2, prefill of 5,960, tok/s", PACK, 3001, lambda: prefill(5960, "fp8", 2), True),
    ("FP8, TP 4, prefill of 5,960, tok/s", PACK, 3767, lambda: prefill(5960, "fp8", 4), True),
    ("FP8, TP 2, prefill of 47,098, tok/s", PACK, 2566, lambda: prefill(47098, "fp8", 2), True),
    ("FP8, TP 4, prefill of 47,098, tok/s", PACK, 3502, lambda: prefill(47098, "fp8", 4), True),
    # Their step has a drafter's pass too, which the formula's lacks.
    ("FP8, TP 2, step of 7 drafts, ms", PACK, 44.72, lambda: 1000 * group("fp8", 2).decode_s(512, 8), True),
    ("FP8, TP 4, step of 7 drafts, ms", PACK, 30.77, lambda: 1000 * group("fp8", 4).decode_s(512, 8), True),
    (
        "8 bits, TP 2, host, first token of 2,048, ms",
        NOTES,
        2748,
        lambda: first_token_ms(2048, "fp8", 2, 1, HOST),
        True,
    ),
    ("8 bits, TP 2, host, % in all-reduces", NOTES, 84, lambda: percent_in_all_reduces(2048, "fp8", HOST), True),
    ("4 bits, TP 2, push, % in all-reduces", NOTES, 33, lambda: percent_in_all_reduces(5210, "sym_int4", PUSH), True),
    ("8 bits, PP 2, first token of 512, ms", NOTES, 345, lambda: first_token_ms(512, "fp8", 1, 2), True),
    ("8 bits, TP 2, host, first token of 512, ms", NOTES, 1613, lambda: first_token_ms(512, "fp8", 2, 1, HOST), False),
    ("8 bits, TP 2, push, first token of 512, ms", NOTES, 481, lambda: first_token_ms(512, "fp8", 2, 1, PUSH), False),
    ("8 bits, PP 2, eager, tok/s", NOTES, 6.08, lambda: decode("fp8", 1, 2, eager=True), False),
    # The width, the prompt and the link of these are not known.
    ("one card, prefill, tok/s", LLAMA_CPP, 446, lambda: prefill(8192, "sym_int4"), False),
    ("PP 2, prefill, tok/s", LLAMA_CPP, 806, lambda: prefill(8192, "sym_int4", 1, 2), False),
    ("TP 2, prefill, tok/s", LLAMA_CPP, 394, lambda: prefill(8192, "sym_int4", 2, 1, HOST), False),
    ("one card, tok/s", LLAMA_CPP, 21.5, lambda: decode("sym_int4"), False),
    ("PP 2, tok/s", LLAMA_CPP, 20.1, lambda: decode("sym_int4", 1, 2), False),
    ("TP 2, tok/s", LLAMA_CPP, 7.0, lambda: decode("sym_int4", 2, 1, HOST), False),
]


@pytest.mark.parametrize(("what", "source", "theirs", "ours", "is_near"), OWNERS, ids=[row[0] for row in OWNERS])
def test_the_formula_is_within_30_percent_of_owners_of_b70s_where_that_is_claimed(what, source, theirs, ours, is_near):
    print(f"\n| {what} | {source} | {theirs:,} | {ours():,.1f} | {ours() / theirs - 1:+.0%} |")
    assert (ours() == pytest.approx(theirs, rel=0.3)) == is_near


@pytest.mark.parametrize(
    ("shape", "width", "context", "token_ms", "first_ms"),
    [
        ("llama-3.1-8b", None, 20480, 4.78, 687),
        ("qwen2.5-32b", None, 512, 17.11, None),
        ("qwen2.5-32b", "fp8", 512, 8.81, None),
        ("qwen2.5-32b", "sym_int4", 512, 6.65, None),
        ("qwen3.5-27b", "sym_int4", 512, 6.24, None),
        ("qwen3.5-27b", None, 131072, 16.11, None),
        ("qwen3.5-27b", None, 32768, None, 3041),
    ],
)
def test_the_formula_stays_within_20_percent_of_the_h200_that_it_was_fitted_to(
    shape, width, context, token_ms, first_ms
):
    speed = group(width, rates=H200, shape=shape).speed(context, 8192)
    assert token_ms is None or 1000 / speed.decode == pytest.approx(token_ms, rel=0.2)
    assert first_ms is None or 1000 * context / speed.prefill == pytest.approx(first_ms, rel=0.2)


def test_a_decode_pays_two_all_reduces_a_layer_and_two_more_and_four_cards_pay_twice_as_long():
    slow = Interconnect(Link(1e-3, math.inf))
    for tp, rounds in ((1, 0), (2, 1), (4, 2)):
        added_s = group(tp=tp, link=slow).decode_s(1) - group(tp=tp, link=NO_COST).decode_s(1)
        assert added_s == pytest.approx(rounds * 130e-3)


@pytest.mark.parametrize(("tp", "sent"), [(2, 1), (4, 1.5), (8, 1.75)])
def test_a_prefill_sends_its_hidden_states_round_a_ring(tp, sent):
    link = Interconnect(Link(0, 1e9), overlap=0)
    added_s = group(tp=tp, link=link).prefill_s(2048, 2048) - group(tp=tp, link=replace(NO_COST, overlap=0)).prefill_s(
        2048, 2048
    )
    assert added_s == pytest.approx(sent * 130 * 2048 * 5120 * 2 / 1e9)


def test_a_full_overlap_leaves_the_longer_of_compute_and_all_reduces():
    seconds = group(tp=2, link=Interconnect(Link(0, 1e9), overlap=1)).prefill_s(2048, 2048)
    assert seconds == pytest.approx(130 * 2048 * 5120 * 2 / 1e9, rel=0.01)


def test_through_the_host_only_tensor_parallelism_loses_its_graphs():
    assert [group(None, tp, pp, HOST).has_graphs for tp, pp in ((1, 1), (1, 2), (2, 1), (2, 2))] == [1, 1, 0, 0]
    assert decode("sym_int4", 2, link=HOST) < decode("sym_int4", 1, 2, HOST) < decode("sym_int4")


@pytest.mark.parametrize(("chunks", "speed_up"), [(1, 1), (4, 16 / 7), (97, 3.88)])
def test_a_pipeline_of_four_has_a_bubble_of_three_chunks(chunks, speed_up):
    only_matmuls = Rates(math.inf, 1e14, math.inf, kernel_s=0, launch_s=0)
    one, four = (group(pp=pp, link=NO_COST, rates=only_matmuls) for pp in (1, 4))
    four = replace(four, split=tuple(p._replace(layers=range(16 * p.stage, 16 * p.stage + 16)) for p in four.split))
    assert one.prefill_s(512 * chunks, 512) / four.prefill_s(512 * chunks, 512) == pytest.approx(speed_up)


def test_the_slowest_card_sets_the_pace_of_shards_and_of_a_pipelines_prefill_but_not_of_its_decode():
    slow = PRODUCTS["B50"].rates
    assert group(tp=2, rates=[B70, slow]).speed(8192, 2048) == pytest.approx(group(tp=2, rates=slow).speed(8192, 2048))
    mixed, alike = (group(pp=2, rates=rates).speed(65536, 512) for rates in ([slow, B70], slow))
    assert mixed.prefill == pytest.approx(alike.prefill, rel=0.1) and mixed.decode > 1.3 * alike.decode


def test_a_window_bounds_what_a_decode_reads():
    windowed = group(shape=SHAPES["llama-3.1-8b"] | {"architectures": ["MistralForCausalLM"], "sliding_window": 4096})
    assert windowed.decode_s(32768) == windowed.decode_s(4096) == group(shape="llama-3.1-8b").decode_s(4096)
