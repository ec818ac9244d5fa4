"""A tiny request whose answer is known from start-up."""

from collections.abc import Sequence

from xpuray_worker.protocol import Capacity, Logprobs, Sampling, Submit

IDLE_PERIOD_S = 30.0

_PROMPT = (464, 3139, 286, 4881, 318, 257, 1748)  # shorter than any page, so the prefix cache never answers for it
_NUM_TOKENS = 4
_TOLERANCE = 0.5  # in nats: 16-bit results move a little with the rest of the batch

Answer = list[tuple[int, Logprobs]]


def question(sequence_id: int, capacity: Capacity) -> Submit:
    prompt = [token % capacity.vocab_size for token in _PROMPT][: max(1, capacity.max_model_len - _NUM_TOKENS)]
    max_tokens = min(_NUM_TOKENS, capacity.max_model_len - len(prompt))
    return Submit(sequence_id, prompt, Sampling(max_tokens=max_tokens, logprobs=8))


def difference(known: Sequence[tuple[int, Logprobs]], answer: Sequence[tuple[int, Logprobs]]) -> str | None:
    """How the answer is wrong, if it is. A near-tie may fall the other way, and nothing can be compared after it."""
    for place, ((known_token, known_scores), (token, scores)) in enumerate(zip(known, answer, strict=True)):
        expected = dict(zip(known_scores.top_ids, known_scores.top_values, strict=True)) | {
            known_token: known_scores.chosen
        }
        gaps = [abs(value - scores.chosen) for value in (known_scores.chosen, expected.get(token, float("-inf")))]
        if not max(gaps) <= _TOLERANCE:
            return (
                f"The canary's token {place} was {token} with logprob {scores.chosen:.2f}. "
                f"At start-up it was {known_token} with {known_scores.chosen:.2f}."
            )
        if token != known_token:
            break
    return None
