"""Records a trained drafter's own logits in a running engine, and makes some of its drafts right."""

from typing import NamedTuple

import torch

from tests.support.ranks import start_ranks
from xpuray_worker.config import SpeculativeConfig


class Pass(NamedTuple):
    known: list  # the sequence's tokens
    drafts: list  # that the later passes of the step read
    logits: torch.Tensor  # [drafts, vocabulary]


def record_passes(monkeypatch, drafter_class, config, turns, sampling):
    """Each turn is prompts that run together. Returns the passes, and how many drafts stood at each place."""
    with start_ranks(config.replace(speculative_config=SpeculativeConfig(method="none"))) as group:
        plain = [each for prompts in turns for each in group.generate(prompts, sampling)]
    texts = [each.request.prompt + each.token_ids for each in plain]
    passes, draft = [], drafter_class.draft

    def scripted(drafter, step, count, caches):
        places = zip(step.rows.tolist(), step.starts.tolist(), strict=True)
        known = [step.input_batch.tokens[row, : start + 1].tolist() for row, start in places]
        futures = [next((text[len(own) :] for text in texts if text[: len(own)] == own), []) for own in known]
        num_right, logits, drafts = len(passes) % (count + 1), [], []

        def pick(own_logits, _):
            place = len(logits)
            logits.append(own_logits.clone())
            drafts.append([(future[place] if place < len(future) else 0) ^ (place >= num_right) for future in futures])
            return torch.tensor(drafts[-1]).clamp(max=own_logits.shape[1] - 1)

        monkeypatch.setattr(drafter, "_pick", pick)
        draft(drafter, step, count, caches)
        for index, (own, future) in enumerate(zip(known, futures, strict=True)):
            if future:
                proposed = step.input_batch.tokens[step.rows[index], len(own) : len(own) + count].tolist()
                passes.append(Pass(own, proposed, torch.stack(logits)[:, index]))

    with start_ranks(config) as group:
        assert not group.ready.fallbacks
        monkeypatch.setattr(drafter_class, "draft", scripted)
        drafted = [each for prompts in turns for each in group.generate(prompts, sampling)]
    assert [each.token_ids for each in drafted] == [each.token_ids for each in plain]
    return passes, group.load.drafts.accepted_by_position
