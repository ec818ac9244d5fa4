"""Checks what a request says about which tokens may be sampled, and puts it in the engine's terms."""

from collections.abc import Sequence
from dataclasses import dataclass

from xpuray.errors import RequestError, check_text
from xpuray.requests import checking, grammars
from xpuray.requests.grammar_check import GrammarChecker
from xpuray.requests.sampling_params import SamplingParams
from xpuray.text.parts import Thinking
from xpuray.text.tokenizer import Tokenizer, require_tokenizer
from xpuray.text.tools.call_format import CallFormat
from xpuray.text.tools.lark import PARAM, split_at_tags
from xpuray_worker.protocol.messages import Budget, Constraint


@dataclass(frozen=True)
class ReplyForm:
    """What a conversation adds to its sampling parameters. A grammar begins after the reasoning."""

    thinking: Thinking | None = None
    calls: str | None = None  # a grammar of tool calls, which the answer must follow
    calls_are_optional: bool = False  # the answer may follow `structured_outputs` instead
    call_format: CallFormat | None = None  # None if no tool may be called
    end_ids: frozenset[int] = frozenset()  # the format's own end tokens


PLAIN_REPLY = ReplyForm()


class Constrainer:
    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens if tokenizer else {}
        size = max([tokenizer.backend.get_vocab_size() if tokenizer else 0, *(token + 1 for token in added.values())])
        self._checker = GrammarChecker(size, added)

    def constraint(self, params: SamplingParams, form: ReplyForm, vocab_size: int) -> Constraint | None:
        """May block for seconds over a grammar that it has not seen. Raises `RequestError`."""
        constraint = Constraint(
            allowed=_allowed(params, vocab_size),
            bad_words=self._bad_words(params.bad_words or ()),
            budget=self._budget(params.thinking_token_budget, form),
            grammar=self._grammar(params, form),
        )
        return None if constraint == Constraint() else constraint

    def _grammar(self, params: SamplingParams, form: ReplyForm) -> str | None:
        answers: dict[str, str] = {}  # the grammars that the answer may follow, by the field that gave each
        if params.structured_outputs is not None:
            answers[PARAM] = grammars.answer_grammar(params.structured_outputs)
        if form.calls is not None and (answers or not form.calls_are_optional):
            if (size := len(form.calls.encode(errors="replace"))) > grammars.MAX_CALLS_BYTES:
                message = f"The tools' schemas come to {size:,} bytes, and may have {grammars.MAX_CALLS_BYTES:,}."
                raise RequestError(f"{message} Send fewer tools.", "tools")
            answers = {grammars.CALLS: form.calls, **(answers if form.calls_are_optional else {})}
        if not answers:
            return None
        tokenizer = require_tokenizer(self._tokenizer, next(iter(answers)))
        if params.ignore_eos:
            raise RequestError("A structured answer ends where it is whole, so leave ignore_eos out.", "ignore_eos")
        grammar = grammars.reply_grammar(answers, form.thinking, tokenizer.special_id)
        if fault := self._checker.fault_of(grammar, may_defer=True):
            name = next(iter(answers)) if len(answers) == 1 else self._at_fault(answers, tokenizer)
            what = "A tool's schema" if name == grammars.CALLS else "The schema, regex or grammar of the answer"
            raise RequestError(f"{what} cannot be used: {fault}.", name)
        return grammar

    def _at_fault(self, answers: dict[str, str], tokenizer: Tokenizer) -> str:
        alone = grammars.reply_grammar({grammars.CALLS: answers[grammars.CALLS]}, None, tokenizer.special_id)
        return grammars.CALLS if self._checker.fault_of(alone) else PARAM

    def _bad_words(self, words: Sequence[str]) -> tuple[tuple[int, ...], ...]:
        """Each word as it is tokenized at the start of a text, and after a space."""
        spellings: set[tuple[int, ...]] = set()
        for word in words:
            if not word.strip():
                raise RequestError("A bad word must have a character that is not a space.", "bad_words")
            check_text("bad_words", word)
            encode = require_tokenizer(self._tokenizer, "bad_words").encode
            spellings.update(tuple(encode(space + word.lstrip(), add_special_tokens=False)) for space in ("", " "))
        return tuple(sorted(filter(None, spellings)))

    def _budget(self, max_tokens: int | None, form: ReplyForm) -> Budget | None:
        """A reply that cannot reason keeps to any budget."""
        if (thinking := form.thinking) is None or max_tokens is None or max_tokens == -1:
            return None
        tokenizer = require_tokenizer(self._tokenizer, "thinking_token_budget")
        # A model that has only a new message could reason again, so without tools its answer is opened too.
        header = "" if form.call_format else thinking.answer_header
        end_ids: list[int] = []
        for piece in split_at_tags(thinking.before_end + thinking.end + thinking.next_message + header):
            special = tokenizer.special_id(piece)
            end_ids += tokenizer.encode(piece, add_special_tokens=False) if special is None else [special]
        marker, body = (form.call_format.markers[0], form.call_format.body) if form.call_format else ("", None)
        start = "" if thinking.is_open else thinking.start
        return Budget(max_tokens, start, thinking.end, tuple(end_ids), marker, body)


def _allowed(params: SamplingParams, vocab_size: int) -> bytes | None:
    """One bit for each token, the lowest first."""
    if params.allowed_token_ids is None:
        return None
    ids = checking.check_token_ids("allowed_token_ids", params.allowed_token_ids, vocab_size)
    bits = bytearray(-(-vocab_size // 8))
    for token in set(ids):
        bits[token >> 3] |= 1 << (token & 7)
    return bytes(bits)
