"""Tiny random DFlash and EAGLE-3 checkpoints in the published layouts, and dense oracles of them with no cache."""

import json
from dataclasses import dataclass, field

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad, silu

from tests.support.tiny_models import SHAPE, VOCAB_SIZE

HIDDEN, HEADS, KV_HEADS, HEAD_SIZE, WIDTH = SHAPE["hidden_size"], 6, 2, 32, 136
EPS, THETA, WINDOW, MASK, DRAFT_VOCAB = 1e-3, 300.0, 11, 511, 200
CONV_SIZE, CONV_GROUP, RANK, TOP_K = 2, 8, 24, 5
FULL, SLIDING = "full_attention", "sliding_attention"
_LAYERS = {
    "hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_SIZE,
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": 64,
    "rms_norm_eps": EPS,
    "rope_parameters": {"rope_type": "default", "rope_theta": THETA},
}
_QWEN3 = {**_LAYERS, "model_type": "qwen3", "num_hidden_layers": 2}
_WINDOWED = {**_QWEN3, "sliding_window": WINDOW, "use_sliding_window": True}
_SECOND = {"conv_kernel_size": CONV_SIZE, "conv_group_size": CONV_GROUP, "selector_rank": RANK, "selector_top_k": TOP_K}


@dataclass(frozen=True)
class Variant:
    """A config, and what it means, which the oracles read in its place."""

    config: dict
    taps: tuple
    masks: tuple = ((None, True),)  # each layer's window, and whether it is causal
    block: int = 0  # none for EAGLE-3
    options: set = field(default_factory=set)


VARIANTS = {
    "dflash": Variant(
        {
            **_QWEN3,
            "architectures": ["DFlashDraftModel"],
            "block_size": 16,
            "num_target_layers": 3,
            "layer_types": [FULL, FULL],
            "sliding_window": None,
            "dflash_config": {"mask_token_id": MASK, "target_layer_ids": [0, 1]},
        },
        (1, 2),
        ((None, False), (None, False)),
        16,
    ),
    "dflash2": Variant(
        {
            **_WINDOWED,
            "architectures": ["DFlash2DraftModel"],
            "is_causal": False,
            "layer_types": [SLIDING, SLIDING],
            "dflash_config": {**_SECOND, "block_size": 8, "mask_token_id": MASK, "target_layer_ids": [0, 1]},
        },
        (1, 2),
        ((WINDOW, False), (WINDOW, False)),
        8,
        {"second"},
    ),
    "dflash-speculators": Variant(
        {
            "speculators_model_type": "dflash",
            "transformer_layer_config": {**_WINDOWED, "layer_types": [SLIDING, FULL]},
            "aux_hidden_state_layer_ids": [0, 2],
            "block_size": 4,
            "draft_vocab_size": DRAFT_VOCAB,
            "mask_token_id": MASK,
            "sample_from_anchor": True,
            "sliding_window_non_causal": False,
        },
        (0, 2),
        ((WINDOW, True), (None, False)),
        4,
        {"head", "from anchor"},
    ),
    "dflash2-speculators": Variant(
        {
            **_SECOND,
            "speculators_model_type": "dflash2",
            "transformer_layer_config": _QWEN3,
            "aux_hidden_state_layer_ids": [1, 2],
            "block_size": 5,
            "draft_vocab_size": VOCAB_SIZE,
            "mask_token_id": MASK,
        },
        (1, 2),
        ((None, False), (None, False)),
        5,
        {"second"},
    ),
    "eagle3": Variant(
        {
            **_LAYERS,
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "num_hidden_layers": 1,
            "draft_vocab_size": DRAFT_VOCAB,
        },
        (2, 1, 0),
        options={"head", "midlayer", "no qk norm"},
    ),
    "eagle3-speculators": Variant(
        {
            "speculators_model_type": "eagle3",
            "transformer_layer_config": {**_QWEN3, "num_hidden_layers": 1},
            "eagle_aux_hidden_state_layer_ids": [0, 1, 2],
            "draft_vocab_size": DRAFT_VOCAB,
            "norm_before_residual": True,
            "fc_norm": True,
        },
        (0, 1, 2),
        options={"head", "norm before residual", "fc_norm"},
    ),
    "eagle3.1-speculators": Variant(
        {
            "speculators_model_type": "eagle3",
            "transformer_layer_config": {**_LAYERS, "model_type": "llama", "num_hidden_layers": 1},
            "eagle_aux_hidden_state_layer_ids": [1, 2],
            "draft_vocab_size": DRAFT_VOCAB,
            "norm_before_fc": True,
            "norm_output": True,
        },
        (1, 2),
        options={"head", "no qk norm", "input_norm", "norm output"},
    ),
}


def make_drafter(folder, name):
    variant, generator, tensors = VARIANTS[name], torch.Generator().manual_seed(1), {}
    for key, shape in _shapes(variant):
        noise = torch.randn(shape, generator=generator)
        is_scale = len(shape) != 2
        tensors[key] = 1 + 0.3 * noise if is_scale else 1.3 * noise / shape[-1] ** (0.25 if "codebook" in key else 0.5)
    if "head" in variant.options:
        known = torch.randperm(VOCAB_SIZE, generator=generator)[:DRAFT_VOCAB].sort().values
        tensors["d2t"] = known - torch.arange(DRAFT_VOCAB)
        tensors["t2d"] = torch.isin(torch.arange(VOCAB_SIZE), known)
    if "midlayer" in variant.options:
        tensors = {key.replace("layers.0", "midlayer"): tensor for key, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(variant.config))
    return folder


def _shapes(variant):
    options, features, inputs = variant.options, len(variant.taps) * HIDDEN, HIDDEN if variant.block else 2 * HIDDEN
    modules = {"fc": (HIDDEN, features), "norm": (HIDDEN,)}
    modules["hidden_norm" if variant.block else "layers.0.hidden_norm"] = (HIDDEN,)
    layer = {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
    for name, heads in (("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS)):
        layer[f"self_attn.{name}_proj"] = (heads * HEAD_SIZE, inputs)
    layer["self_attn.o_proj"] = (HIDDEN, HEADS * HEAD_SIZE)
    layer |= {"mlp.gate_proj": (WIDTH, HIDDEN), "mlp.up_proj": (WIDTH, HIDDEN), "mlp.down_proj": (HIDDEN, WIDTH)}
    if "no qk norm" not in options:
        layer |= {"self_attn.q_norm": (HEAD_SIZE,), "self_attn.k_norm": (HEAD_SIZE,)}
    if "second" in options:
        modules["candidate_selector.hidden_projection"] = (RANK, HIDDEN)
        yield from (
            (f"candidate_selector.{each}_codebook", (VOCAB_SIZE, RANK)) for each in ("predecessor", "successor")
        )
        for name in ("attention_conv", "mlp_conv"):
            layer[f"{name}.kernel_projection"] = (2 * CONV_SIZE * HIDDEN // CONV_GROUP, HIDDEN)
            yield from ((f"layers.{index}.{name}.base_kernel", (2, CONV_SIZE, HIDDEN)) for index in range(2))
    modules |= {"lm_head": (DRAFT_VOCAB, HIDDEN)} if "head" in options else {}
    modules |= {"input_norm": (features,)} if "input_norm" in options else {}
    modules |= {f"fc_norm.{index}": (HIDDEN,) for index in range(3) if "fc_norm" in options}
    modules |= {f"layers.{index}.{name}": layer[name] for index in range(len(variant.masks)) for name in layer}
    yield from ((f"{name}.weight", shape) for name, shape in modules.items())


class DrafterOracle:
    """`target` is transformers' model."""

    def __init__(self, folder, name, target):
        self.variant, self.options = VARIANTS[name], VARIANTS[name].options
        stored = load_file(folder / "model.safetensors")
        self.weights = {key.replace("midlayer", "layers.0").removesuffix(".weight"): stored[key] for key in stored}
        self.target = target
        self.embedding = target.get_input_embeddings().weight.detach()
        self.weights.setdefault("lm_head", target.get_output_embeddings().weight.detach())

    @torch.no_grad()
    def features(self, tokens):
        states = self.target(torch.tensor([tokens]), output_hidden_states=True).hidden_states
        return torch.cat([states[tap][0] for tap in self.variant.taps], dim=1)

    def logits(self, features, tokens, drafts):
        """[drafts, vocabulary]: what each draft after `tokens` is picked from, given the drafts before it."""
        compute = self._dflash if self.variant.block else self._eagle3
        return compute(features[: len(tokens) - 1], tokens, drafts)

    def _dflash(self, features, tokens, drafts):
        context = self._norm("hidden_norm", self._linear("fc", features))
        x = self.embedding[[tokens[-1]] + [MASK] * (self.variant.block - 1)]
        for index, mask in enumerate(self.variant.masks):
            layer = f"layers.{index}"
            inner, finish = self._convolved(f"{layer}.attention_conv", self._norm(f"{layer}.input_layernorm", x))
            x = x + finish(self._attention(layer, torch.cat((context, inner)), *mask)[len(context) :])
            inner, finish = self._convolved(f"{layer}.mlp_conv", self._norm(f"{layer}.post_attention_layernorm", x))
            x = x + finish(self._mlp(layer, inner))
        hidden = self._norm("norm", x)[0 if "from anchor" in self.options else 1 :][: len(drafts)]
        logits = self._head(hidden)
        if "second" not in self.options:
            return logits
        before = self.weights["candidate_selector.predecessor_codebook"][[tokens[-1], *drafts[:-1]]]
        query = before * self._linear("candidate_selector.hidden_projection", hidden)
        scores = logits + self._linear("candidate_selector.successor_codebook", query)
        return scores.masked_fill(logits < logits.topk(TOP_K).values[:, -1:], -torch.inf)

    def _eagle3(self, features, tokens, drafts):
        if "input_norm" in self.options:
            features = self._norm("input_norm", features)
        if "fc_norm" in self.options:
            features = torch.cat([self._norm(f"fc_norm.{n}", part) for n, part in enumerate(features.chunk(3, 1))], 1)
        hidden, outputs = self._linear("fc", features), []
        for count in range(len(drafts)):
            embedded = self._norm("layers.0.input_layernorm", self.embedding[tokens[1:] + drafts[:count]])
            normed = self._norm("layers.0.hidden_norm", hidden)
            x = normed if "norm before residual" in self.options else hidden
            x = (x + self._attention("layers.0", torch.cat((embedded, normed), 1), None, True))[-1:]
            x = x + self._mlp("layers.0", self._norm("layers.0.post_attention_layernorm", x))
            outputs.append(self._norm("norm", x))
            hidden = torch.cat((hidden, outputs[-1] if "norm output" in self.options else x))
        return self._head(torch.cat(outputs))

    def _head(self, hidden):
        known = self._linear("lm_head", hidden)
        if "head" not in self.options:
            return known
        logits = torch.full((len(hidden), VOCAB_SIZE), -torch.inf)
        logits[:, self.weights["t2d"]] = known
        return logits

    def _attention(self, layer, x, window, is_causal):
        name, positions = f"{layer}.self_attn", torch.arange(len(x))
        query, key, value = (self._linear(f"{name}.{each}_proj", x).view(len(x), -1, HEAD_SIZE) for each in "qkv")
        if "no qk norm" not in self.options:
            query, key = self._norm(f"{name}.q_norm", query), self._norm(f"{name}.k_norm", key)
        turns = torch.exp(1j * positions[:, None, None] * THETA ** (-torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE))
        query, key = (torch.complex(*each.chunk(2, dim=2)) * turns for each in (query, key))
        key, value = (each.repeat_interleave(HEADS // KV_HEADS, dim=1) for each in (key, value))
        scores = torch.einsum("qhd,khd->hqk", query, key.conj()).real / HEAD_SIZE**0.5
        back = positions[:, None] - positions
        scores = scores.masked_fill((back < 0) & is_causal | (back >= (window or len(x))), -torch.inf)
        return self._linear(f"{name}.o_proj", torch.einsum("hqk,khd->qhd", scores.softmax(2), value).flatten(1))

    def _convolved(self, name, x):
        """The input of a block, and what to apply to its output."""
        if "second" not in self.options:
            return x, lambda y: y
        changes = self._linear(f"{name}.kernel_projection", x).view(len(x), 2, CONV_SIZE, -1)
        weights = self.weights[f"{name}.base_kernel"] + changes.repeat_interleave(CONV_GROUP, dim=3)

        def convolve(y, side):
            return sum(weights[:, side, back] * pad(y, (0, 0, back, -back)) for back in range(CONV_SIZE))

        return convolve(x, 0), lambda y: convolve(y, 1)

    def _mlp(self, layer, x):
        gate, up = (self._linear(f"{layer}.mlp.{each}_proj", x) for each in ("gate", "up"))
        return self._linear(f"{layer}.mlp.down_proj", silu(gate) * up)

    def _linear(self, name, x):
        return x @ self.weights[name].T

    def _norm(self, name, x):
        return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * self.weights[name]
