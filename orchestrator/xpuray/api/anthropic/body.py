"""The fields of a request. A `type` that is a plain string is checked later, so that its refusal can name it."""

from typing import Any, ClassVar, Literal, TypeVar

from msgspec import Struct, field

from xpuray.api.bodies import ConstrainedBody
from xpuray.errors import RequestError

Value = TypeVar("Value")


class ToolDefinition(Struct):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    allowed_callers: list[str] | None = None


class ToolChange(Struct):
    type: str
    name: str | None = None
    definition: ToolDefinition | None = None


class DocumentSource(Struct):
    type: str
    data: str | None = None
    url: str | None = None
    content: "str | list[ContentBlock] | None" = None


class ContentBlock(Struct):
    type: str
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: "str | list[ContentBlock] | dict[str, Any] | None" = None
    is_error: bool | None = None
    status: str | None = None
    tool_name: str | None = None
    tool: ToolChange | None = None
    source: DocumentSource | str | None = None
    title: str | None = None
    context: str | None = None
    citations: Any = None


class ToolUseChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None
    display: str | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    effort: str | None = None
    format: OutputFormat | None = None


class BlockMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock] = ""
    # Of a system message:
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: OutputConfig | None = None


class ContextEdit(Struct):
    type: str
    keep: Any = None


class ContextManagement(Struct):
    edits: list[ContextEdit] | None = None


class CountBody(ConstrainedBody, kw_only=True):
    is_completion_protocol: ClassVar[bool] = False

    messages: list[BlockMessage]
    system: str | list[ContentBlock] = ""
    tools: list[ToolDefinition] = field(default_factory=list)
    tool_choice: ToolUseChoice = field(default_factory=ToolUseChoice)
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = field(default_factory=OutputConfig)
    context_management: ContextManagement = field(default_factory=ContextManagement)
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    # These are here to be refused.
    container: Any = None
    mcp_servers: Any = None
    compaction: Any = None
    thread: Any = None
    resumption: Any = None


class MessagesBody(CountBody, kw_only=True):
    sampling_fields = frozenset({"temperature", "top_p", "top_k", "seed", "priority", "cache_salt"})

    max_tokens: int
    stream: bool = False
    stop_sequences: list[str] | None = None
    output_format: OutputFormat | None = None  # the older place of output_config.format
    request_id: str | None = None


def given(value: Value | None, owner: str, name: str) -> Value:
    """For a field that only some types of its struct need."""
    if value is None:
        raise RequestError(f"{owner} needs the field {name}.")
    return value
