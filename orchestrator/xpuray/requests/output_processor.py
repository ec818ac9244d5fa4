"""One sequence as its caller sees it: tokens come in, and text, logprobs and a finish reason come out."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from xpuray.errors import RequestError, UnavailableError
from xpuray.images.image import Image
from xpuray.lora.spool import Adapter
from xpuray.requests.sampling_params import SamplingParams
from xpuray.text.detokenizer import Detokenizer
from xpuray.text.stop_strings import StopScanner
from xpuray_worker.protocol.messages import FinishReason, Logprobs, Output, Sampling
from xpuray_worker.protocol.tokens import Tokens


class GenerationError(RuntimeError):
    """The engine gave up on a sequence."""


def raise_if_failed(output: Output) -> None:
    if output.finish_reason == "error":
        message = output.error or "The engine failed on this request."
        if output.error_kind in ("constraint", "convicted"):
            raise RequestError(message)  # clients retry a 500, and this would fail again
        raise (UnavailableError if output.error_kind == "unavailable" else GenerationError)(message)


class Delta(NamedTuple):
    """What a choice has gained since it was last asked."""

    text: str
    start: int  # the first new one among the choice's tokens
    is_first: bool


class OutputProcessor:
    """The result does not depend on how the engine's tokens were grouped into outputs."""

    def __init__(
        self,
        prompt: Tokens,
        sampling: Sampling,
        params: SamplingParams,
        stops: tuple[str, ...],
        detokenizer: Detokenizer | None,
        adapter: Adapter | None = None,
    ) -> None:
        self.prompt = prompt
        self.sampling = sampling
        self.images: Sequence[Image] = ()  # those that `sampling` names
        self.token_ids = array("i")
        self.logprobs: list[Logprobs] = []
        self.text_offsets = array("i")  # where each token's text begins
        self.prompt_logprobs: list[Logprobs] = []
        self.num_cached_tokens = 0
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None
        self._adapter = adapter  # keeps it in the spool, for a recovery after its name was unloaded
        self._scores_only = params.max_tokens == 0  # the engine samples one token all the same, which is dropped
        self._callers_stop_ids = tuple(params.stop_token_ids or ())
        self._keeps_stop = params.include_stop_str_in_output
        self._detokenizer = detokenizer if params.detokenize else None
        self._scanner = StopScanner(stops, keep_match=self._keeps_stop) if stops else None
        self._text = bytearray()  # as a list of pieces it would take ten times the memory
        self._num_characters = 0
        self._num_taken: int | None = None  # tokens, as of the last `take`

    def advance(self, output: Output) -> bool:
        """Returns whether the choice is finished. If `output` is not, the caller must free the sequence."""
        raise_if_failed(output)
        if not self.token_ids:
            self.num_cached_tokens = output.num_cached_tokens
            self.prompt_logprobs = output.prompt_logprobs or self.prompt_logprobs
        if self._scores_only:
            if output.finish_reason:
                self._finish("length")
            return self.finish_reason is not None
        for position, token in enumerate(output.token_ids):
            self.token_ids.append(token)
            self.text_offsets.append(self._num_characters)
            if output.logprobs:
                self.logprobs.append(output.logprobs[position])
            if output.finish_reason == "stop" and position == len(output.token_ids) - 1:
                self.stop_reason = token if token in self._callers_stop_ids else None
                if not self._keeps_stop:
                    break
            if self._detokenizer and self._write(self._detokenizer.step(token)):
                return True
        if output.finish_reason:
            self._finish(output.finish_reason)
            return True
        return False

    def take(self) -> Delta:
        """Hands over the text that has gathered. The choice keeps no copy."""
        delta = Delta(self._text.decode(), self._num_taken or 0, self._num_taken is None)
        self._text.clear()
        self._num_taken = len(self.token_ids)
        return delta

    def _write(self, text: str) -> bool:
        """Returns whether the text completed a stop string."""
        self._num_characters += len(text)
        if self._scanner is None:
            self._text += text.encode()
            return False
        self._text += self._scanner.feed(text, armed=len(self.token_ids) > self.sampling.min_tokens).encode()
        if self._scanner.match is None:
            return False
        self.finish_reason, self.stop_reason = "stop", self._scanner.match
        return True

    def _finish(self, reason: FinishReason) -> None:
        if self._detokenizer and self._write(self._detokenizer.flush()):
            return
        if self._scanner:
            self._text += self._scanner.flush().encode()
        self.finish_reason = reason
