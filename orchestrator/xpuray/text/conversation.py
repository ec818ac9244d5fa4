"""A chat in no protocol's words. Chat completions, messages and responses are each read into one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Role = Literal["system", "developer", "user", "assistant", "tool"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]  # in rising order


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str = ""
    parameters: Mapping[str, Any] | None = None  # a JSON schema
    strict: bool = False


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON


@dataclass(frozen=True, slots=True)
class Turn:
    role: Role
    content: str = ""
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None  # the call that a tool's turn answers
    name: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Conversation:
    turns: tuple[Turn, ...]
    images: tuple[Any, ...] = ()  # URLs, or PIL's images; each has a mark in the content of a turn
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["none", "auto", "required"] = "auto"
    named_tool: str | None = None  # with "required", the one that must be called
    parallel_tool_calls: bool = True
    thinking: bool | None = None  # None leaves it to the template
    reasoning_effort: str | None = None
    include_reasoning: bool = True
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False  # the template writes them
