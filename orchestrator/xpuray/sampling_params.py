"""What a caller asks of generation, before it is checked and its defaults are filled in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """The names are vLLM's. None takes the value of the model's generation config, or else a neutral one."""

    n: int = 1
    max_tokens: int | None = 16  # None runs to the model's `max_new_tokens`, or to the end of the context
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
