"""The prompt in which Qwen3-Reranker was trained to judge a document."""

import tokenizers

from xpuray.errors import RequestError, check_text
from xpuray.text.framing import tokenize_head
from xpuray.text.tokenizer import Tokenizer

DEFAULT_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_PREFIX = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
_SUFFIX = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"


class RerankerPrompt:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._prefix, self._suffix = (tokenizer.encode(text, add_special_tokens=False) for text in (_PREFIX, _SUFFIX))
        self._longest_token = tokenizer.longest_token
        # It knows no added token, so a document cannot end the turn and answer for the model.
        self._plain = tokenizers.Tokenizer(tokenizer.backend.model)
        self._plain.normalizer = tokenizer.backend.normalizer
        self._plain.pre_tokenizer = tokenizer.backend.pre_tokenizer

    def encode(self, query: str, document: str, instruction: str | None = None, limit: int | None = None) -> list[int]:
        """With a `limit`, the document is cut, and then the query. The suffix stays, as the model answers it."""
        for name, text in (("query", query), ("document", document), ("instruction", instruction or "")):
            check_text(name, text)
        if query.startswith(_PREFIX):  # vLLM's clients write the template themselves
            body = query.removeprefix(_PREFIX) + document.removesuffix(_SUFFIX)
        else:
            body = f"<Instruct>: {instruction or DEFAULT_INSTRUCTION}\n<Query>: {query}\n<Document>: {document}"
        ids = tokenize_head(self._plain, body, limit or len(body), self._longest_token)
        if limit is not None:
            if limit <= (frame := len(self._prefix) + len(self._suffix)):
                message = f"The reranker's template takes {frame} tokens, so {limit} leave none for text. Allow more."
                raise RequestError(message, "truncate_prompt_tokens")
            ids = ids[: limit - frame]
        return [*self._prefix, *ids, *self._suffix]
