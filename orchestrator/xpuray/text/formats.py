"""The table of chat formats. A new family adds a row here, and a parser if its calls are of a new kind."""

from collections.abc import Callable
from dataclasses import dataclass

from xpuray.text.parts import MISTRAL_THINK, THINK, Thinking
from xpuray.text.tools import gemma, harmony
from xpuray.text.tools.call_format import CallFormat
from xpuray.text.tools.hermes import Hermes
from xpuray.text.tools.llama import Llama
from xpuray.text.tools.mistral import Mistral
from xpuray.text.tools.qwen_xml import QwenXml


@dataclass(frozen=True, slots=True)
class ReasoningTags:
    parsers: tuple[str, ...]  # its names for --reasoning-parser
    start: str
    end: str
    # What opens the assistant's turn and what ends a turn, in the models that use these tags.
    headers: tuple[str, ...]
    turn_ends: tuple[str, ...]
    efforts: tuple[str, ...] = ()  # those that the models know, if their templates print any word

    def thinking(self, prompt: str) -> Thinking | None:
        """Looks only at the turn that the model continues: a tag in an earlier message is that message's text."""
        turn = self._open_turn(prompt).lstrip()
        if turn.startswith(self.start):
            return None if self.end in turn else Thinking(self.start, self.end, is_open=True)
        tail = prompt.rstrip()
        return None if tail.endswith(self.end) else Thinking(self.start, self.end, is_open=tail.endswith(self.start))

    def _open_turn(self, prompt: str) -> str:
        start = max((prompt.rfind(header) + len(header) for header in self.headers if header in prompt), default=None)
        turn = "" if start is None else prompt[start:]
        return "" if any(end in turn for end in self.turn_ends) else turn


class _GemmaTags(ReasoningTags):
    def thinking(self, prompt: str) -> Thinking:
        """The model may open an empty thought even after one that the prompt has closed."""
        found = super().thinking(prompt)
        return Thinking(self.start, self.end, is_open=bool(found and found.is_open), before_end="\n")


class _HarmonyTags(ReasoningTags):
    def thinking(self, prompt: str) -> Thinking | None:
        header, has_body, _ = self._open_turn(prompt).partition(harmony.MESSAGE)
        if has_body and not (header + has_body).endswith(self.start):
            return None
        return Thinking(
            self.start, self.end, bool(has_body), next_message=harmony.ASSISTANT, answer_header=harmony.FINAL
        )


@dataclass(frozen=True, slots=True)
class Format:
    parsers: tuple[str, ...]  # its names for --tool-call-parser
    calls: Callable[[str], CallFormat]  # is given the sample that the template wrote
    # Each way in which the family's templates write the call `look(path="here")` with the id `a1b2c3d4e`.
    # Whitespace is ignored.
    samples: tuple[str, ...]
    reasoning: ReasoningTags


_THINK = ReasoningTags(
    ("qwen3", "deepseek_r1"),
    *THINK,
    headers=("<|im_start|>assistant", "<|end_header_id|>", "\uff5cAssistant\uff5c>"),  # ChatML, Llama 3 and DeepSeek
    turn_ends=("<|im_end|>", "<|eot_id|>", "\uff5cend\u2581of\u2581sentence\uff5c>"),
)

HARMONY = Format(
    ("openai",),
    lambda sample: harmony.Harmony(),
    (
        '<|start|>assistant to=functions.look<|channel|>commentary json<|message|>{"path": "here"}',
        '<|start|>assistant to=functions.look<|channel|>commentary <|constrain|>json<|message|>{"path": "here"}',
        '<|start|>assistant<|channel|>commentary to=functions.look <|constrain|>json<|message|>{"path": "here"}',
    ),
    _HarmonyTags(
        ("openai_gptoss",),
        harmony.ANALYSIS,
        harmony.END,
        headers=(harmony.ASSISTANT,),
        turn_ends=(harmony.END, harmony.CALL, harmony.RETURN),
        efforts=("low", "medium", "high"),
    ),
)

# A template is given the first row that it matches. The first row also serves templates that match none.
FORMATS = (
    Format(
        ("hermes",),
        lambda sample: Hermes(),
        (
            '<tool_call>{"name": "look", "arguments": {"path": "here"}}</tool_call>',
            '<tool_call>{"arguments": {"path": "here"}, "name": "look"}</tool_call>',
        ),
        _THINK,
    ),
    Format(
        ("qwen3_xml", "qwen3_coder"),
        lambda sample: QwenXml(),
        ("<tool_call><function=look><parameter=path>here</parameter></function></tool_call>",),
        _THINK,
    ),
    Format(("llama3_json",), lambda sample: Llama(), ('{"name": "look", "parameters": {"path": "here"}}',), _THINK),
    Format(
        ("mistral",),
        Mistral,
        (
            '[TOOL_CALLS][{"name": "look", "arguments": {"path": "here"}, "id": "a1b2c3d4e"}]',
            '[TOOL_CALLS][{"name": "look", "arguments": {"path": "here"}}]',
            '[TOOL_CALLS]look[CALL_ID]a1b2c3d4e[ARGS]{"path": "here"}',
            '[TOOL_CALLS]look[ARGS]{"path": "here"}',
        ),
        ReasoningTags(("mistral",), *MISTRAL_THINK, headers=("[/INST]", "[/TOOL_RESULTS]"), turn_ends=("</s>",)),
    ),
    Format(
        ("gemma4",),
        lambda sample: gemma.Gemma(),
        ('<|tool_call>call:look{path:<|"|>here<|"|>}<tool_call|>',),
        _GemmaTags(
            ("gemma4",),
            gemma.THOUGHT,
            gemma.THOUGHT_END,
            headers=("<|turn>model", "<tool_response|>"),  # the model's turn goes on after a tool's result
            turn_ends=(gemma.TURN_END,),
        ),
    ),
    HARMONY,
)

BY_TOOL_PARSER = {name: row for row in FORMATS for name in row.parsers}
BY_REASONING_PARSER = {name: row.reasoning for row in FORMATS for name in row.reasoning.parsers}
