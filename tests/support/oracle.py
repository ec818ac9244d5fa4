"""What transformers computes in float32, over whole sequences and with no cache."""

import torch


class Oracle:
    def __init__(self, model):
        """A checkpoint's folder, or a model that no config describes."""
        from transformers import AutoModelForCausalLM

        if not isinstance(model, torch.nn.Module):
            model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")
        self._model = model

    @torch.inference_mode()
    def logprobs(self, token_ids):
        """[tokens, vocabulary]. Row i is the distribution of the token after token i."""
        return self._model(torch.tensor([token_ids]), use_cache=False).logits[0].log_softmax(-1)

    def errors(self, completion):
        """The distance of every logprob that a `ranks.Completion` reports: of chosen and of likeliest tokens."""
        request = completion.request
        assert len(completion.logprobs) == len(completion.token_ids) > 0
        wants_prompt = request.sampling.prompt_logprobs is not None
        assert len(completion.prompt_logprobs) == (len(request.prompt) - 1 if wants_prompt else 0)

        tokens = request.prompt + request.output + completion.token_ids
        reported = completion.prompt_logprobs + completion.logprobs
        rows = self.logprobs(tokens[:-1])[-len(reported) :]
        errors = []
        for row, token, scores in zip(rows, tokens[-len(reported) :], reported, strict=True):
            # The alternatives must have the right values for their ids, and be the likeliest.
            expected = torch.cat([row[[token, *scores.top_ids]], row.topk(len(scores.top_ids)).values])
            errors.append(torch.tensor([scores.chosen, *scores.top_values, *scores.top_values]) - expected)
        return torch.cat(errors).abs()

    def worst_error(self, completions):
        return torch.cat([self.errors(completion) for completion in completions]).max().item()
