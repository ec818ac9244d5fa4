"""Gives a conversation to a chat template in a form that the template neither refuses nor loses."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from xpuray.text.conversation import Tool, Turn
from xpuray.text.dialect import Dialect
from xpuray.text.probing import Probe, Render, nearest_effort
from xpuray.text.tools import history
from xpuray.text.tools.history import Layout, Message


class Prompter:
    """Safe to use from several threads."""

    def __init__(self, render: Render, dialect: Dialect) -> None:
        self.fallbacks: list[str] = []
        self._calls = dialect.calls
        self._probes = {each: Probe(render, with_tools=each) for each in (True, False)}
        self._tags = dialect.tags
        self._layout = cache(self._find_layout)
        self._known_efforts = dialect.tags.efforts if dialect.tags else ()
        self._efforts = self._known_efforts or self._probes[False].efforts() or self._probes[True].efforts()
        self._hidden = self._probes[True].hidden_parameters()
        shows_tools = self._probes[True].shows_tools()
        # Whether the template itself writes tools and calls, in a request with tools and in one without.
        self._is_native = {
            each: shows_tools and not dialect.is_guessed and probe.shows_calls() for each, probe in self._probes.items()
        }
        instead = f"so a request's tools are described in its system turn, in the format {dialect.tool_parser}."
        if not shows_tools:
            self.fallbacks.append(f"The chat template does not render tools, {instead}")
        elif dialect.is_guessed:
            self.fallbacks.append(
                f"The chat template writes tool calls in no known format, {instead} "
                "If the model's own format has a parser, name it with --tool-call-parser."
            )
        elif not self._is_native[True]:
            self.fallbacks.append(f"The chat template does not render tool calls and their results, {instead}")
        elif self._probes[True].loses_text_beside_calls(self._layout(True, True, False)):
            self.fallbacks.append(
                "The chat template has no place for text in a turn that calls tools, so later prompts leave it out."
            )

    def for_template(
        self, turns: Sequence[Turn], tools: Sequence[Tool]
    ) -> tuple[list[Message], list[dict[str, Any]] | None]:
        """The `messages` and `tools` of `apply_chat_template`."""
        if not self._is_native[bool(tools)]:
            turns, tools = history.in_plain_turns(turns, tools, self._calls), ()
        has_calls = bool(tools) or any(turn.tool_calls or turn.role == "tool" for turn in turns)
        layout = self._layout(bool(tools), has_calls, turns[-1].role == "assistant")
        messages = history.messages(history.arranged(turns, layout, self._calls), layout)
        return messages, [
            history.tool_definition(self._calls.for_template(tool, self._hidden)) for tool in tools
        ] or None

    def with_taken_effort(self, variables: Mapping[str, Any]) -> Mapping[str, Any]:
        effort = variables.get("reasoning_effort")
        if self._known_efforts and variables.get("enable_thinking") is False:  # such a model has no other switch
            effort = "none"
        if not isinstance(effort, str):
            return variables
        return {**variables, "reasoning_effort": nearest_effort(effort, self._efforts)}

    def _find_layout(self, with_tools: bool, with_calls: bool, prefilled: bool) -> Layout:
        return self._probes[with_tools].layout(self._calls, self._tags, with_calls=with_calls, prefilled=prefilled)
