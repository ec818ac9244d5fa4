"""Flaws that only steps with drafts have must switch speculation off aloud, and leave the rest as it is."""

from dataclasses import replace
from functools import partial

import pytest

from tests.support.devices import CardLike
from tests.support.graph_ranks import spoil_picks_of_rank_1, with_graphs
from tests.support.ranks import start_ranks
from tests.support.tiny_models import make_checkpoint
from xpuray_kernels.backends.reference import ReferenceBackend
from xpuray_worker.config import EngineConfig, SpeculativeConfig
from xpuray_worker.layers.model import Model
from xpuray_worker.protocol.messages import Sampling


def keep_rejected_tokens(accept_tokens):
    def flawed(self, caches, accepted):
        accept_tokens(self, caches, replace(accepted, counts=accepted.counts * 0 + accepted.width))

    return flawed


def lose_accepted_drafts(accept_tokens):
    def flawed(self, caches, accepted):
        accept_tokens(self, caches, replace(accepted, counts=accepted.counts.clamp(max=1)))

    return flawed


def miss_the_last_key(attend):
    def flawed(self, query, cache, batch, *rest):
        if batch.decode_width > 1:
            lengths = batch.host_context_lens and [length - 1 for length in batch.host_context_lens]
            batch = replace(batch, context_lens=batch.context_lens - 1, host_context_lens=lengths)
        return attend(self, query, cache, batch, *rest)

    return flawed


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp("model"), "qwen3.5")
    speculation = SpeculativeConfig(method="ngram", num_speculative_tokens=3)
    limits = {"max_num_seqs": 2, "max_model_len": 64}
    return EngineConfig(model=str(folder), kernels="reference", speculative_config=speculation, **limits)


@pytest.mark.parametrize("only_in_graphs", [False, True])
@pytest.mark.parametrize(
    ("owner", "method", "flaw"),
    [
        (Model, "accept_tokens", keep_rejected_tokens),
        pytest.param(Model, "accept_tokens", lose_accepted_drafts, marks=pytest.mark.slow),
        (ReferenceBackend, "attend", miss_the_last_key),
    ],
)
def test_a_wrong_rollback_or_wide_attention_is_left_out_aloud(config, monkeypatch, owner, method, flaw, only_in_graphs):
    device, sound = CardLike(), getattr(owner, method)
    flawed = flaw(sound)
    monkeypatch.setattr("xpuray_worker.engine.loop.open_device", lambda *_: device)
    monkeypatch.setattr(owner, method, lambda *rest: (sound if only_in_graphs > device.is_replaying else flawed)(*rest))
    with start_ranks(config) as group:
        [fallback] = group.ready.fallbacks
        assert "Speculative decoding is off" in fallback and "against plain decoding" in fallback
        assert group.ready.capacity.speculation is None and group.ready.capacity.graph_buckets == (1, 2)
        [completion] = group.generate([[1, 2] * 8], Sampling(max_tokens=8, logit_bias=((1, 100.0),)))
    assert completion.token_ids == [1] * 8 and group.load.drafts.num_drafts == 0


@pytest.mark.slow
@pytest.mark.parametrize("condition", ["bucket", "needs_floors"])
def test_all_ranks_drop_graphs_whose_picks_are_wrong_on_one(config, condition):
    prepare = partial(with_graphs, partial(spoil_picks_of_rank_1, condition))
    with start_ranks(config.replace(collective="gloo"), 2, prepare) as group:
        [fallback] = group.ready.fallbacks
        assert "run eagerly" in fallback and "its tokens are wrong" in fallback
        [completion] = group.generate([[1, 2] * 8], Sampling(max_tokens=8, logit_bias=((1, 100.0),)))
    assert completion.token_ids == [1] * 8
