"""Generation, embeddings and scores from Python, without a server."""

import atexit
import itertools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import lru_cache, partial
from numbers import Integral
from typing import Any, Self, TypeVar

from xpuray.config.settings import SERVER_ONLY, LoraModule, parse_settings
from xpuray.config.vllm_options import judge_option
from xpuray.errors import RequestError
from xpuray.lora.registry import AdapterRegistry, find_modules
from xpuray.lora.spool import Adapter
from xpuray.offline.batch_progress import show_progress
from xpuray.offline.chat import load_images, open_chat, read_conversations
from xpuray.offline.drivers import Choice, open_driver
from xpuray.offline.pooling import embedding_outputs, read_params, scoring_outputs
from xpuray.requests.checking import check_token_ids
from xpuray.requests.constraining import ReplyForm
from xpuray.requests.input_processor import InputProcessor
from xpuray.requests.output_processor import OutputProcessor
from xpuray.requests.pooling import PoolingParams, PoolingProcessor, Task, check_task
from xpuray.requests.pooling_results import EmbeddingRequestOutput, Pooled, ScoringRequestOutput
from xpuray.requests.results import RequestOutput, request_output
from xpuray.requests.sampling_params import SamplingParams
from xpuray.text.conversation import Conversation
from xpuray.text.dialect import find_dialect
from xpuray.text.parts import Thinking
from xpuray_worker.config import ConfigError


@dataclass(frozen=True)
class LoRARequest:
    """The fields are vLLM's. An adapter is read when its name first comes, and again if the path changes."""

    lora_name: str
    lora_int_id: int = 0  # adapters are told apart by their content, so any number will do
    lora_path: str = ""
    base_model_name: str | None = None  # in place of the one in the adapter's config
    load_inplace: bool = False  # read the files again


Prompt = str | Sequence[int] | Mapping[str, Any]
Lora = str | LoRARequest | None
Messages = Sequence[Mapping[str, Any]]
Item = TypeVar("Item")
_Admitted = tuple[str | None, list[OutputProcessor]]  # a prompt's text, and its choices

_WAYS: dict[Task, str] = {"generate": "LLM.generate", "embed": "LLM.embed", "score": "LLM.score"}
_MAX_TEMPLATES = 4  # each holds a tokenizer
_MAX_REQUESTED_ADAPTERS = 64  # one that is dropped can be read again, as its request has the path


class LLM:
    """Takes the server's settings as keywords. With one rank, the engine runs in this process."""

    def __init__(self, model: str, **settings: Any) -> None:
        parsed = parse_settings({"model": str(model), **settings})
        for name in SERVER_ONLY:
            if name in parsed.model_fields_set:
                raise ConfigError(f"{name} is a setting of the server, and LLM starts none. Leave it out.")
        if parsed.data_parallel_size > 1:
            raise ConfigError("LLM runs one replica. Leave data_parallel_size out, or use `xpuray serve`.")
        find_modules(parsed)
        self._input_processor = InputProcessor(parsed)
        self._pooler = self._input_processor.pooler
        self._pooling = PoolingProcessor(self._pooler, self._input_processor.tokenizer) if self._pooler else None
        self._chat_with = lru_cache(_MAX_TEMPLATES)(partial(open_chat, parsed, self._input_processor))
        self._callers_tokenizer: Any = None
        self._request_ids = itertools.count()
        self._reasoning_parser = parsed.reasoning_parser
        self._requested: list[str] = []  # the names that came by `LoRARequest`, the least recently used first
        self._lock = threading.Lock()
        with ExitStack() as resources:
            self._driver = resources.enter_context(open_driver(parsed))
            self._registry = AdapterRegistry(parsed, self._driver.spool)
            self._release = weakref.finalize(self, resources.pop_all().close)
        if parsed.world_size > 1:
            # Keeps this object from the garbage collector, which might try to stop the group on its own thread.
            atexit.register(self.close)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        lora_request: Lora | Sequence[Lora] = None,
    ) -> list[RequestOutput]:
        """One result for each prompt, in order. If any is invalid, raises `ValueError` before running the others.

        An adapter is a name from `lora_modules` or a `LoRARequest`: one for all prompts, or a list with one for each.
        """
        check_task(self._pooler, "generate", _WAYS)
        batch = _as_batch(prompts)

        def admit(prompt: str | Sequence[int], params: SamplingParams, adapter: Adapter | None) -> _Admitted:
            input_processor, capacity = self._input_processor, self._driver.capacity
            ids = input_processor.encode(prompt, capacity, params) if isinstance(prompt, str) else prompt
            choices = input_processor.admit(ids, params, capacity, adapter, form=ReplyForm(self._thinking(ids, params)))
            return prompt if isinstance(prompt, str) else None, choices

        return self._run(batch, admit, sampling_params, lora_request, with_bar=use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
        lora_request: Lora | Sequence[Lora] = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """One result for each conversation, whose prompt is the one that the server would make.

        As in vLLM, the text is what the model wrote, with its reasoning and tool calls left in it.
        """
        check_task(self._pooler, "generate", _WAYS)
        judge_option("chat_template_content_format", chat_template_content_format)
        if tokenization_kwargs:
            message = "tokenization_kwargs is not supported. To cut a prompt, use truncate_prompt_tokens."
            raise RequestError(message, "tokenization_kwargs")
        conversations = read_conversations(
            messages,
            tools,
            chat_template_kwargs,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        if mm_processor_kwargs and any(conversation.images for conversation in conversations):
            raise RequestError("mm_processor_kwargs cannot differ by call. Give it to LLM(...).", "mm_processor_kwargs")
        chat, capacity = self._chat_with(chat_template), self._driver.capacity

        def admit(conversation: Conversation, params: SamplingParams, adapter: Adapter | None) -> _Admitted:
            sources = conversation.images
            images = load_images(chat.input_processor.find_images(sources, capacity, params)) if sources else []
            choices = [answer.choice for answer in chat.admit(conversation, params, capacity, adapter, images=images)]
            return chat.input_processor.require_tokenizer("messages").decode(list(choices[0].prompt)), choices

        return self._run(conversations, admit, sampling_params, lora_request, with_bar=use_tqdm)

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """One vector for each text or list of ids, in order. If any is invalid, raises `ValueError` and runs none."""
        params = read_params(pooling_params, truncate_prompt_tokens, tokenization_kwargs)
        pooled = self._processor_for("embed").embed(_as_batch(prompts), params, self._driver.capacity)
        self._pool(pooled, with_bar=use_tqdm)
        return embedding_outputs(pooled, self._request_ids)

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        /,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[ScoringRequestOutput]:
        """One score for each document, against the one query or against its own. An embedder gives the cosine."""
        params = read_params(pooling_params, truncate_prompt_tokens, tokenization_kwargs)
        first, second = ([each] if isinstance(each, str) else list(each) for each in (queries, documents))
        pooled = self._processor_for("score").score(first, second, params, self._driver.capacity)
        self._pool(pooled, with_bar=use_tqdm)
        return scoring_outputs(pooled, self._request_ids)

    def get_tokenizer(self) -> Any:
        """The model's transformers tokenizer. Changes to it do not reach `generate` or `chat`."""
        if self._callers_tokenizer is None:
            self._callers_tokenizer = self._input_processor.require_tokenizer("get_tokenizer").copy_for_caller()
        return self._callers_tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """A field that is None takes the value of the model's generation config."""
        return SamplingParams()

    def close(self) -> None:
        """Frees the model's memory, and ends any process that was started for it."""
        atexit.unregister(self.close)
        with self._lock:
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(
        self,
        batch: Sequence[Item],
        admit: Callable[[Item, SamplingParams, Adapter | None], _Admitted],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None,
        lora_request: Lora | Sequence[Lora],
        *,
        with_bar: bool,
    ) -> list[RequestOutput]:
        all_params, loras = _params_for_each(sampling_params, len(batch)), _lora_for_each(lora_request, len(batch))
        with self._lock:
            self._require_open()
            adapters = {lora: self._find_adapter(lora) for lora in dict.fromkeys(loras)}
            admitted = [
                admit(item, params, adapters[lora]) for item, params, lora in zip(batch, all_params, loras, strict=True)
            ]
            groups = [group for _, group in admitted]
            ids = [str(next(self._request_ids)) for _ in groups]
            self._drive(groups, with_bar=with_bar)
        return [
            request_output(request_id, prompt, group, self._input_processor.tokenizer if params.detokenize else None)
            for request_id, (prompt, group), params in zip(ids, admitted, all_params, strict=True)
        ]

    def _processor_for(self, task: Task) -> PoolingProcessor:
        check_task(self._pooler, task, _WAYS)
        assert self._pooling is not None
        return self._pooling

    def _pool(self, pooled: Pooled, *, with_bar: bool) -> None:
        with self._lock:
            self._require_open()
            self._drive([[each] for each in pooled.by_length()], with_bar=with_bar)

    def _drive(self, groups: Sequence[Sequence[Choice]], *, with_bar: bool) -> None:
        with show_progress(groups) if with_bar and groups else nullcontext(lambda _: None) as on_finish:
            self._driver.run([choice for group in groups for choice in group], on_finish)

    def _require_open(self) -> None:
        if not self._release.alive:
            raise RuntimeError("This LLM has been closed. Make another.")

    def _thinking(self, prompt: Sequence[int], params: SamplingParams) -> Thinking | None:
        """No template is applied here, so only `reasoning_parser` says that a reply may reason."""
        if self._reasoning_parser in (None, "none"):
            if params.thinking_token_budget is not None:
                raise RequestError("thinking_token_budget needs LLM(reasoning_parser=...).", "thinking_token_budget")
            return None
        if params.thinking_token_budget is None and params.structured_outputs is None:
            return None
        ids = check_token_ids("prompt", prompt, self._driver.capacity.vocab_size)
        text = self._input_processor.require_tokenizer("reasoning_parser").decode(ids)
        return find_dialect(None, None, self._reasoning_parser).thinking(text)

    def _find_adapter(self, lora: Any) -> Adapter | None:
        if not isinstance(lora, LoRARequest):
            return self._registry.find(lora).adapter
        module = LoraModule.requested(lora.lora_name, str(lora.lora_path), lora.base_model_name)
        known = next((each for each in self._registry.adapters if each.name == module.name), None)
        is_current = known is not None and known.source == module.path and not lora.load_inplace
        served = known if known and is_current else self._registry.load(module, replace=True)
        if known is None or module.name in self._requested:
            self._requested = [name for name in self._requested if name != module.name] + [module.name]
            if len(self._requested) > _MAX_REQUESTED_ADAPTERS:
                self._registry.unload(self._requested.pop(0))
        return served.adapter


def _params_for_each(given: SamplingParams | Sequence[SamplingParams] | None, count: int) -> Sequence[SamplingParams]:
    if given is None or isinstance(given, SamplingParams):
        given = [given or SamplingParams()] * count
    if not all(isinstance(params, SamplingParams) for params in given):
        raise RequestError("sampling_params must be a SamplingParams, or a list of them.")
    if len(given) != count:
        raise RequestError(f"There are {count} prompts and {len(given)} SamplingParams. Give one, or one for each.")
    if any(params.stop and not params.detokenize for params in given):
        raise RequestError("stop needs the text. Leave detokenize on, or use stop_token_ids.", "stop")
    return given


def _lora_for_each(given: Lora | Sequence[Lora], count: int) -> list[Any]:
    loras = list(given) if isinstance(given, list | tuple) else [given] * count
    if len(loras) != count:
        raise RequestError(f"There are {count} prompts and {len(loras)} adapters. Give one, or one for each.")
    if not all(isinstance(lora, str | LoRARequest | None) for lora in loras):
        raise RequestError("lora_request must be an adapter's name, a LoRARequest, or a list of them.")
    return loras


def _as_batch(prompts: Any) -> list[str | Sequence[int]]:
    batch: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    if batch and isinstance(batch[0], Integral):
        return [batch]
    return [_unwrap(prompt) if isinstance(prompt, Mapping) else prompt for prompt in batch]


def _unwrap(prompt: Mapping[str, Any]) -> Any:
    """vLLM's way of writing a prompt."""
    if list(prompt) not in (["prompt"], ["prompt_token_ids"]):
        raise RequestError("A prompt given as a dict has one key, prompt or prompt_token_ids.", "prompt")
    return next(iter(prompt.values()))
