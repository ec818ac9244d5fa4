"""Prompts with images for a group of ranks, and what transformers computes for them."""

import hashlib
from dataclasses import dataclass

import torch
from msgspec.structs import replace
from safetensors.torch import save

from tests.support.oracle import Oracle
from tests.support.tiny_models import random_prompt
from tests.support.tiny_vision import IMAGE_END, IMAGE_START, IMAGE_TOKEN, model_inputs, processed
from xpuray_worker.protocol.messages import ImageSpan


def text(length, seed=0):
    return [token % IMAGE_TOKEN for token in random_prompt(length, seed)]


@dataclass
class Illustrated:
    """A tiny model with a vision tower."""

    kind: str
    folder: object
    model: torch.nn.Module

    def __post_init__(self):
        self.data, self._images = {}, {}

    def request(self, parts, sampling):
        """Each part is a list of tokens or an image. Gives the prompt and its sampling."""
        prompt, spans = [], []
        for part in parts:
            if not isinstance(part, list):
                tensors, grid = processed(self.kind, part)
                digest = hashlib.sha256(repr(grid).encode() + (data := save(tensors))).digest()
                self.data[digest], self._images[digest] = data, part
                spans.append(ImageSpan(digest, len(prompt) + 1, grid[0] * grid[1], grid))
                part = [IMAGE_START, *[IMAGE_TOKEN] * spans[-1].length, IMAGE_END]
            prompt += part
        return prompt, replace(sampling, images=tuple(spans))

    def generate(self, group, conversations, sampling, output=()):
        prompts, samplings = zip(*(self.request(parts, sampling) for parts in conversations), strict=True)
        group.spool.images |= self.data
        return group.generate(prompts, list(samplings), output)

    def worst_error(self, completions):
        spans = (each.request.sampling.images for each in completions)
        oracles = (_Seeing(self, own, [self._images[span.digest] for span in own]) for own in spans)
        return max(oracle.worst_error([each]) for oracle, each in zip(oracles, completions, strict=True))


class _Seeing(Oracle):
    def __init__(self, subject, spans, images):
        self._model, self._spans = subject.model, spans
        self._inputs = model_inputs(subject.kind, images) if images else {}

    @torch.inference_mode()
    def logprobs(self, token_ids):
        token_ids = torch.tensor([token_ids])
        kinds = torch.zeros_like(token_ids)
        for span in self._spans:
            kinds[0, span.start : span.end] = 1
        self._model.model.rope_deltas = None  # or a call without images would take those of the last one
        output = self._model(input_ids=token_ids, mm_token_type_ids=kinds, use_cache=False, **self._inputs)
        return output.logits[0].log_softmax(-1)
