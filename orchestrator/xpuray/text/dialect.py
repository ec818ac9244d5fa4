"""How one model writes tool calls and reasoning, named by a flag or found by rendering its chat template."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xpuray.errors import RequestError
from xpuray.text.conversation import Tool
from xpuray.text.formats import BY_REASONING_PARSER, BY_TOOL_PARSER, FORMATS, HARMONY, ReasoningTags
from xpuray.text.parts import Thinking
from xpuray.text.probing import Probe, Render
from xpuray.text.reply import ReplyParser
from xpuray.text.tools.call_format import CallFormat
from xpuray.text.tools.lark import Lark, split_at_tags
from xpuray_worker.config import ConfigError

TOOL_PARSERS = tuple(BY_TOOL_PARSER)
REASONING_PARSERS = (*BY_REASONING_PARSER, "none")


@dataclass(frozen=True, slots=True)
class Dialect:
    tool_parser: str
    reasoning_parser: str
    calls: CallFormat
    tags: ReasoningTags | None
    is_guessed: bool  # neither a flag nor the template says how calls are written

    @property
    def markers(self) -> frozenset[str]:
        """The text of tokens that the parsers must see, even if they are special."""
        return frozenset(self.calls.markers) | self._reasoning_markers

    @property
    def _reasoning_markers(self) -> frozenset[str]:
        return frozenset([*split_at_tags(self.tags.start), self.tags.end] if self.tags else ())

    def markers_for(self, tools: Sequence[Tool], thinking: Thinking | None) -> frozenset[str]:
        """A marker that no parser will take out is skipped like any other special token."""
        if tools or self.calls.reads_reasoning:
            return self.markers
        return self._reasoning_markers if thinking else frozenset()

    def thinking(self, prompt_text: str) -> Thinking | None:
        """None if no reasoning can follow this prompt."""
        return self.tags.thinking(prompt_text) if self.tags else None

    def parser(
        self, tools: Sequence[Tool], thinking: Thinking | None, *, forced: bool = False, only_strict: bool = False
    ) -> ReplyParser:
        """Without tools, no calls are looked for. `forced` says that the answer follows `calls_grammar`.

        `only_strict` says that the grammar is there only for the sake of the strict tools.
        """
        return ReplyParser(self.calls, tools, thinking, forced=forced, only_strict=only_strict)

    def calls_grammar(
        self, tools: Sequence[Tool], *, parallel: bool, special: Callable[[str], int | None], after_text: bool = False
    ) -> str:
        """llguidance's Lark for one call, or for one or more. `special` gives the id of an added token.

        With `after_text` the answer is free, and only the calls that it may end with are held to their schemas.
        The caller has checked that no tool's name has a quote or a bracket.
        """
        if not tools:
            raise RequestError("A tool call is required, but there are no tools. Send some.", "tools")
        lark = Lark(special)
        return lark.source(self.calls.grammar(lark, tools, parallel=parallel, after_text=after_text))


def find_dialect(render: Render | None, tool_parser: str | None, reasoning_parser: str | None) -> Dialect:
    """`render` is None for a model without a template."""
    for name, known in ((tool_parser, TOOL_PARSERS), (reasoning_parser, REASONING_PARSERS)):
        if name and name not in known:
            raise ValueError(f"There is no parser named {name!r}. Choose one of {', '.join(known)}.")
    probes = [Probe(render, with_tools=each) for each in (True, False)] if render else []
    found = next(filter(None, (probe.format() for probe in probes)), None)
    row = BY_TOOL_PARSER[tool_parser] if tool_parser else found[0] if found else None
    if not reasoning_parser:
        written = (probe.reasoning_tags() for probe in probes)
        tags = HARMONY.reasoning if row is HARMONY else next(filter(None, written), None)
        reasoning_parser = tags.parsers[0] if tags else "none"
    is_harmony = reasoning_parser in HARMONY.reasoning.parsers
    row = row or (HARMONY if is_harmony else FORMATS[0])
    if is_harmony != (row is HARMONY):
        raise ConfigError(
            f"The tool-call parser {tool_parser or row.parsers[0]} does not go with the reasoning parser "
            f"{reasoning_parser}: openai and openai_gptoss work only together. "
            "Leave out --tool-call-parser and --reasoning-parser, or name both."
        )
    sample = found[1] if found and found[0] is row else row.samples[0]
    return Dialect(
        tool_parser or row.parsers[0],
        reasoning_parser,
        row.calls(sample),
        BY_REASONING_PARSER.get(reasoning_parser),
        is_guessed=not (tool_parser or found),
    )
