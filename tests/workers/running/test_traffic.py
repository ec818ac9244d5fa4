"""The calls and bytes that a decode step puts on the bus, and that all of them come from its graphs."""

import json
import os
from functools import partial

import pytest
import torch
from msgspec.structs import replace

from benchmarks.scaling_rank import StandIn, build_rank
from benchmarks.shapes import SHAPES
from tests.support.devices import CardLike
from tests.support.graph_ranks import with_graphs
from tests.support.ranks import one_thread, start_ranks
from xpuray_worker.config import EngineConfig, SpeculativeConfig
from xpuray_worker.device import open_device
from xpuray_worker.distributed.torch_collective import TorchCollective
from xpuray_worker.engine import rank as rank_module
from xpuray_worker.models import read_architecture
from xpuray_worker.models.split import single_stage
from xpuray_worker.protocol.messages import Sampling, Speculation
from xpuray_worker.running.runner import Runner
from xpuray_worker.scheduling.plan import Admission, Guess, StepMasks, decode_plan, made_up_pages

FULL_GATHER_BYTES = 256 * 152_064 * 2  # Qwen2.5's logits in bfloat16. What ranks send now is the same for any size.
TOY = read_architecture(SHAPES["toy"])
LAYER_CALLS = 1 + 2 * TOY.num_layers
GREEDY = Sampling(max_tokens=6)
TOP_K, TOP_P = replace(GREEDY, temperature=0.7, top_k=20, top_p=0.8), replace(GREEDY, temperature=0.7, top_p=0.9)
PENALISED = replace(GREEDY, repetition_penalty=1.2, frequency_penalty=0.5, logit_bias=((3, 1.0),))
SCORED = replace(GREEDY, logprobs=20)
DRAFTS = Speculation(method="ngram", widths=(4,), max_tokens=256, max_rows=64, is_adaptive=False, match_lengths=(2, 4))


class Watched(StandIn):
    """It counts the calls from Python, those of them outside a `CardLike`'s replays, and those that the device ran."""

    def __init__(self, device):
        super().__init__(2)
        self._device = device
        self.num_eager = 0
        self.on_device = torch.zeros(1, dtype=torch.int64, device=device.torch_device)

    def all_reduce(self, tensor):
        self.num_eager += not getattr(self._device, "is_replaying", False)
        self.on_device.add_(1)
        return super().all_reduce(tensor)

    def reset(self):
        self.traffic.clear()
        self.num_eager = 0
        self.on_device.zero_()


@torch.inference_mode()
def recorded_rank(device, shapes, **changes):
    sizes = {"max_num_seqs": max(shapes)[0], "max_model_len": 64, "num_gpu_blocks_override": 8}
    config = EngineConfig(model="toy", device=device.kind, **sizes)
    rank = build_rank(config, TOY, single_stage(TOY.num_layers, 2), 0, Watched(device), device, **changes)
    for shape in shapes:
        rank.runner.decoder.capture(*shape)
    return rank


@torch.inference_mode()
def step(rank, size, width, sampling, is_masked):
    rows = list(range(size))
    plan = replace(
        decode_plan(rows, [2] * size, [size], width),
        admissions=[Admission(row, [1, 2, 3], [], sampling) for row in rows],
        new_pages=made_up_pages(rank.capacity, rows, 8),
        guesses=[Guess(row, 3, [4] * (width - 1), 2) for row in rows if width > 1],
        masked=rows * is_masked,
    )
    rank.collective.reset()
    masks = StepMasks(list(range(size * width)), b"\x55" * (size * width * TOY.vocab_size // 8))
    result = rank.runner.run(plan, masks)
    assert len(result.token_ids) == size * width and len(result.logprobs) == size * width * (sampling == SCORED)


@pytest.fixture(scope="module")
def rank():
    with one_thread():
        yield recorded_rank(CardLike(), [(256, 1), (64, 4)], speculation=DRAFTS)


@pytest.mark.parametrize(
    ("sampling", "width", "is_masked", "calls"),
    [
        pytest.param(GREEDY, 1, False, 1, id="greedy"),
        pytest.param(TOP_K, 1, False, 1, id="top-k"),
        pytest.param(TOP_P, 1, False, 17, id="top-p"),
        pytest.param(PENALISED, 1, False, 1, id="penalties"),
        pytest.param(GREEDY, 1, True, 1, id="masks"),
        pytest.param(SCORED, 1, False, 2, id="logprobs"),
        pytest.param(TOP_K, 4, True, 1, id="drafts"),
    ],
)
def test_256_rows_sample_in_graphs_with_under_a_hundredth_of_a_full_gather(rank, sampling, width, is_masked, calls):
    step(rank, 256 // width, width, sampling, is_masked)
    traffic = rank.collective.traffic
    assert (traffic["layer_calls"], traffic["sampling_calls"], rank.collective.num_eager) == (LAYER_CALLS, calls, 0)
    assert traffic["layer_bytes"] == LAYER_CALLS * 256 * TOY.hidden_size * 4
    assert traffic["sampling_bytes"] < FULL_GATHER_BYTES / 100


@pytest.mark.gpu
@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
def test_on_a_card_replayed_decodes_run_their_collectives_and_python_calls_none():
    rank = recorded_rank(open_device(torch.accelerator.current_accelerator().type, 0), [(2, 1)])
    cases = [(GREEDY, False, 1), (TOP_K, False, 1), (TOP_P, False, 9), (PENALISED, True, 1), (SCORED, False, 2)]
    for sampling, is_masked, calls in cases:
        step(rank, 2, 1, sampling, is_masked)
        assert (rank.collective.num_eager, int(rank.collective.on_device)) == (0, LAYER_CALLS + calls)


def note_collectives(folder):
    """Each rank writes a line for each collective of a served decode step."""
    device, counted, plans = CardLike(), TorchCollective._counted, [None]

    def noting(method, plan_of):
        def run(self, subject, *rest):
            plans[0] = plan_of(subject)
            return method(self, subject, *rest)

        return run

    def noted(self, *arguments):
        if (plan := plans[0]) and plan.step and plan.num_decodes == len(plan.rows):
            with (folder / f"{os.getpid()}.calls").open("a") as file:
                print("replayed" if device.is_replaying else "eager", plan.width, file=file)
        return counted(self, *arguments)

    rank_module.open_device = lambda *_: device
    Runner._update = noting(Runner._update, lambda plan: plan)
    Runner._launch_layers = noting(Runner._launch_layers, lambda launched: launched.plan)
    TorchCollective._counted = noted


@pytest.mark.slow
@pytest.mark.parametrize("stages", [1, 2])
def test_real_ranks_with_a_drafter_make_no_collective_outside_the_graphs_of_a_decode(tmp_path, stages):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 2, "vocab_size": 512}
    shape = SHAPES["qwen3.5-27b"] | sizes | {"num_hidden_layers": 4, "full_attention_interval": 2}
    (tmp_path / "config.json").write_text(json.dumps(shape))
    config = EngineConfig(
        model=str(tmp_path),
        load_format="dummy",
        kernels="reference",
        collective="gloo",
        pipeline_parallel_size=stages,
        max_num_seqs=2,
        max_model_len=30,
        speculative_config=SpeculativeConfig(method="mtp", num_speculative_tokens=2),
    )
    with start_ranks(config, 2 * stages, partial(with_graphs, partial(note_collectives, tmp_path))) as group:
        assert group.ready.capacity.graph_buckets and not group.ready.fallbacks
        completions = group.generate([[1, 2, 3]] * 5, [GREEDY, TOP_K, TOP_P, PENALISED, SCORED])
    assert len(completions[-1].logprobs) == 6
    calls = [set(path.read_text().splitlines()) for path in tmp_path.glob("*.calls")]
    assert len(calls) == 2 * stages and all({"replayed 3"} <= own <= {"replayed 1", "replayed 3"} for own in calls)
