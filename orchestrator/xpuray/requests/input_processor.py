"""Turns prompts and sampling parameters into sequences that are safe to run. The API and `LLM` share it."""

import hashlib
import random
from collections.abc import Sequence

from msgspec.structs import replace

from xpuray.config.settings import Settings
from xpuray.errors import RequestError, check_text
from xpuray.images.loader import ImageLoader, RequestImages, Source
from xpuray.lora.spool import Adapter
from xpuray.requests import checking
from xpuray.requests.constraining import PLAIN_REPLY, Constrainer, ReplyForm
from xpuray.requests.model_defaults import read_defaults
from xpuray.requests.output_processor import OutputProcessor
from xpuray.requests.sampling_params import SamplingParams, check_params
from xpuray.text.detokenizer import Detokenizer
from xpuray.text.token_cache import TokenCache
from xpuray.text.tokenizer import Tokenizer, load_tokenizer, require_tokenizer
from xpuray_worker.loading.checkpoint import locate, locate_tokenizer
from xpuray_worker.loading.pooling import find_pooler
from xpuray_worker.protocol.messages import Capacity, Sampling

_SEED_BITS = 63
_SLICE_CHARS = 2**15
_CHARS_PER_TOKEN = 6  # more than in prose or code, so a prompt that fits is seldom tokenized twice


class InputProcessor:
    def __init__(self, settings: Settings) -> None:
        folder = locate(settings.model, settings.revision, weights=False, download_dir=settings.download_dir)
        self.pooler = find_pooler(folder, settings)
        self.tokenizer: Tokenizer | None = None
        if not settings.skip_tokenizer_init:
            source = locate_tokenizer(settings.model, settings.revision, settings.tokenizer, settings.download_dir)
            self.tokenizer = load_tokenizer(source, settings)
        end_id = self.tokenizer.end_id if self.tokenizer else None
        self._defaults = read_defaults(folder, end_id, settings)
        self._constrainer = Constrainer(self.tokenizer)
        # Without prefix caching, the time of an answer must tell nothing of earlier prompts.
        self._remembers = settings.enable_prefix_caching
        self._token_cache = TokenCache(self.tokenizer.backend, self.tokenizer.template_text) if self.tokenizer else None
        self.image_loader = ImageLoader(settings, folder)
        self._seeds = random.Random(settings.seed)

    @property
    def reuses_ids(self) -> bool:
        """False if the tokenizer gives no place to cut a conversation at."""
        return bool(self._token_cache and self._token_cache.can_cut)

    def require_tokenizer(self, param: str) -> Tokenizer:
        return require_tokenizer(self.tokenizer, param)

    def encode(
        self,
        text: str,
        capacity: Capacity,
        params: SamplingParams | None = None,
        *,
        add_special_tokens: bool = True,
        caller: bytes = b"",
    ) -> memoryview:
        """Refuses, without the cost of tokenizing it all, a text that is far beyond the context.

        `params` are those it will run with. A text that is only counted, or is truncated, may be many times longer.
        Ids are remembered for each `caller` and salt apart. A count has no salt, so it leaves nothing behind.
        """
        tokenizer, most = self.require_tokenizer("prompt"), capacity.max_model_len
        must_fit = params is not None and params.truncate_prompt_tokens is None
        if len(text) > most * tokenizer.longest_token:
            raise _too_long(text, most)
        check_text("prompt", text)

        def check(unknown: str) -> None:
            if must_fit and _has_more_tokens(tokenizer, unknown, most):
                raise _too_long(text, most)

        owner, keeps = _owner(caller, params), self._remembers and params is not None
        assert self._token_cache is not None
        return self._token_cache.encode(text, owner, add_special_tokens=add_special_tokens, keeps=keeps, check=check)

    def find_images(
        self, sources: Sequence[Source], capacity: Capacity, params: SamplingParams | None, caller: bytes = b""
    ) -> RequestImages:
        """They are remembered as the ids of a text are."""
        owner, keeps = _owner(caller, params), self._remembers and params is not None
        return RequestImages(self.image_loader, sources, capacity.max_image_tokens, owner, keeps=keeps)

    def admit(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        capacity: Capacity,
        adapter: Adapter | None = None,
        *,
        form: ReplyForm = PLAIN_REPLY,
        markers: frozenset[str] = frozenset(),
        like: Sampling | None = None,
    ) -> list[OutputProcessor]:
        """The `n` choices of one prompt. Raises `RequestError`, and may block for seconds over a new grammar.

        `markers` are the special tokens that a parser must see, and outlast `skip_special_tokens`.
        `like` is of an earlier prompt of the same request, whose checks, grammar and biases are then shared.
        """
        params = params if like else check_params(params)
        ids = checking.truncate(checking.check_prompt(prompt, capacity.vocab_size), params, capacity)
        max_tokens = checking.check_max_tokens(params.max_tokens, len(ids), self._defaults, capacity)
        defaults = self._defaults._replace(end_token_ids=self._defaults.end_token_ids | form.end_ids)
        sampling = checking.check_sampling(params, max_tokens, defaults, capacity.vocab_size)
        stops = (params.stop,) if isinstance(params.stop, str) else tuple(params.stop or ())
        for stop in stops:
            self.require_tokenizer("stop")
            check_text("stop", stop)
        seed = self._seeds.getrandbits(_SEED_BITS) if params.seed is None else params.seed % 2**_SEED_BITS
        if like is None:
            sampling = replace(sampling, constraint=self._constrainer.constraint(params, form, capacity.vocab_size))
        else:
            sampling = replace(sampling, constraint=like.constraint, logit_bias=like.logit_bias)
        tokenizer, skips = self.tokenizer, params.skip_special_tokens
        found = map(tokenizer.special_id, markers) if tokenizer else ()
        kept = frozenset(token for token in found if token is not None)
        return [
            OutputProcessor(
                ids,
                replace(sampling, seed=_seed_of_choice(seed, index), adapter=adapter.digest if adapter else None),
                params,
                stops,
                Detokenizer(tokenizer.pieces, ids, skip_special=skips, kept=kept) if tokenizer else None,
                adapter,
            )
            for index in range(params.n)
        ]


def _owner(caller: bytes, params: SamplingParams | None) -> bytes:
    return hashlib.blake2b(ascii((caller, params.cache_salt if params else None)).encode(), digest_size=16).digest()


def _too_long(text: str, most: int) -> RequestError:
    message = (
        f"This model's maximum context length is {most} tokens, and the prompt, of {len(text)} characters, has more. "
    )
    return RequestError(message + "Shorten it.", "prompt", code="context_length_exceeded")


def _has_more_tokens(tokenizer: Tokenizer, text: str, most: int) -> bool:
    """True only if it surely has. Counts in slices, since a megabyte takes most of a second and over 100 MiB."""
    if len(text) <= max(_SLICE_CHARS, _CHARS_PER_TOKEN * most):
        return False
    count = 0
    for start in range(0, len(text), _SLICE_CHARS):
        ids = tokenizer.encode(text[start : start + _SLICE_CHARS], add_special_tokens=False)
        count += len(ids) - tokenizer.longest_token  # a token that is cut may fall apart into so many
        if count > most:
            return True
    return False


def _seed_of_choice(seed: int, index: int) -> int:
    """Hashed rather than counted up, so that requests with neighbouring seeds share no choice."""
    if index == 0:
        return seed
    digest = hashlib.blake2b(f"{seed}/{index}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) % (1 << _SEED_BITS)
