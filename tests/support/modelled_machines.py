"""Step times of real model shapes on made-up devices, by a roofline."""

from dataclasses import dataclass

from benchmarks.shapes import SHAPES
from xpuray_worker.models import read_architecture
from xpuray_worker.models.blocks import Attention
from xpuray_worker.scheduling.work import count_weights, mark_shares


def _llama(layers, hidden, mlp, heads, kv_heads):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp, "head_dim": hidden // heads}
    return SHAPES["llama-3.1-8b"] | sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads}


CONFIGS = [
    _llama(30, 576, 1536, 9, 3) | {"vocab_size": 49_152},  # 135M
    *(SHAPES[name] for name in ("llama-3.1-8b", "qwen3.5-27b", "qwen2.5-32b", "qwen3.5-35b-a3b")),
    _llama(88, 12_288, 28_672, 96, 8),  # 123B
]
ARCHITECTURES = [read_architecture(config) for config in CONFIGS]
WEIGHTS = [count_weights(architecture) for architecture in ARCHITECTURES]
DRAFT_PASS_SHARE = 0.06  # of a step: one layer and the output head
SLOWEST_FLOPS, SLOWEST_BYTES_S = 2e12, 3e10  # the fastest device has 100 times both


@dataclass(frozen=True)
class Machine:
    model: int  # among ARCHITECTURES
    speed: float

    @classmethod
    def random(cls, rng):
        return cls(rng.randrange(len(ARCHITECTURES)), 100 ** rng.choice([0, 1, rng.random(), rng.random()]))

    @property
    def num_layers(self):
        return ARCHITECTURES[self.model].num_layers

    @property
    def mark_shares(self):
        return mark_shares(ARCHITECTURES[self.model])

    def time_s(self, work):
        """Four-bit weights, and eager launches for a step with prompt tokens."""
        shape, (stored, active) = ARCHITECTURES[self.model].blocks_of(Attention)[0], WEIGHTS[self.model]
        flops, bytes_s = SLOWEST_FLOPS * self.speed, SLOWEST_BYTES_S * self.speed
        tokens, attending = work.decodes + work.drafts + work.prefill_tokens, round(1 / self.mark_shares[3])
        matmuls_s = max(min(stored, active * tokens) / 2 / bytes_s, 2 * active * tokens / flops)
        pairs_s = 4 * attending * shape.num_heads * shape.head_size * work.attention_pairs / (flops / 4)
        cache_s = 4 * attending * shape.num_kv_heads * shape.head_size * work.context_tokens / bytes_s
        launches_s = self.num_layers * (5e-4 if work.prefill_tokens else 2e-5)
        return max(launches_s, matmuls_s + max(pairs_s, cache_s)) * (1 + DRAFT_PASS_SHARE * work.draft_passes)
