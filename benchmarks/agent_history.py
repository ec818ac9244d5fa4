"""A coding agent's conversation, in the words of each protocol. The files that it reads are Python's own library."""

import json
import random
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

Json = dict[str, Any]

_STEPS_A_QUERY = 20
_PROSE = "Now I will look at how this is used, since the error must come from the caller → see below. "
_ARGUMENTS = {name: {"type": "string", "description": f"The {name} to use."} for name in ("path", "pattern", "reason")}
TOOLS: list[Json] = [
    {"name": name, "description": _PROSE, "parameters": {"type": "object", "properties": _ARGUMENTS}}
    for name in ("read_file", "write_file", "edit_file", "search", "run")
]


class History:
    """`messages` are as a chat template takes them."""

    def __init__(self, seed: int) -> None:
        self._rng = random.Random(seed)
        self._files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        self.messages: list[Json] = [{"role": "system", "content": f"You are coding agent number {seed}."}]
        self.ask()

    def ask(self) -> None:
        """Qwen's templates then drop the reasoning of all the steps since the last query."""
        if self.messages[-1]["role"] == "tool":
            self.messages.append({"role": "assistant", "content": "It is done."})
        self.messages.append({"role": "user", "content": f"Mend bug {self._rng.getrandbits(32)}."})

    def step(self, num_characters: int) -> None:
        """A call, and a result of so many characters."""
        rng, call_id = self._rng, f"call_{len(self.messages)}"
        path = rng.choice(self._files)
        arguments = {"path": path.name, "pattern": f"line {rng.getrandbits(16)}"}
        call = {"id": call_id, "type": "function", "function": {"name": "read_file", "arguments": arguments}}
        reasoning = f"{_PROSE}{rng.getrandbits(32)}"
        self.messages.append({"role": "assistant", "content": "", "reasoning_content": reasoning, "tool_calls": [call]})
        source = path.read_text(errors="replace")
        start = rng.randrange(max(len(source) - num_characters, 1))
        self.messages.append({"role": "tool", "content": source[start:][:num_characters], "tool_call_id": call_id})

    def work(self, num_steps: int, num_characters: int) -> None:
        """So many steps, with results of this mean length, and a new query now and then."""
        for _ in range(num_steps):
            self.step(self._rng.randint(1, 2 * num_characters))
            if self._rng.random() < 1 / _STEPS_A_QUERY:
                self.ask()


def _chat(messages: list[Json], max_tokens: int) -> Json:
    def worded(message: Json) -> Json:
        calls = [
            call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
            for call in message.get("tool_calls", ())
        ]
        return message | {"tool_calls": calls} if calls else message

    tools = [{"type": "function", "function": tool} for tool in TOOLS]
    return {"messages": list(map(worded, messages)), "tools": tools, "max_tokens": max_tokens}


def _messages(messages: list[Json], max_tokens: int) -> Json:
    def worded(message: Json) -> Json:
        if message["role"] == "tool":
            result = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}
            return {"role": "user", "content": [result]}
        if "tool_calls" not in message:
            return message
        uses = [
            {"type": "tool_use", "id": call["id"], "name": function["name"], "input": function["arguments"]}
            for call in message["tool_calls"]
            for function in [call["function"]]
        ]
        return {"role": "assistant", "content": [{"type": "thinking", "thinking": message["reasoning_content"]}, *uses]}

    system, *rest = messages
    tools = [{"name": each["name"], "description": _PROSE, "input_schema": each["parameters"]} for each in TOOLS]
    return {"system": system["content"], "messages": list(map(worded, rest)), "tools": tools, "max_tokens": max_tokens}


def _responses(messages: list[Json], max_tokens: int) -> Json:
    items: list[Json] = []
    for message in messages:
        if message["role"] == "tool":
            output = {"call_id": message["tool_call_id"], "output": message["content"]}
            items.append({"type": "function_call_output", **output})
        elif "tool_calls" in message:
            text = {"type": "reasoning_text", "text": message["reasoning_content"]}
            items.append({"type": "reasoning", "content": [text]})
            for call in message["tool_calls"]:
                function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
                items.append({"type": "function_call", "call_id": call["id"], **function})
        else:
            items.append(message)
    return {"input": items, "tools": [{"type": "function", **tool} for tool in TOOLS], "max_output_tokens": max_tokens}


BODIES: dict[str, Callable[[list[Json], int], Json]] = {
    "/v1/chat/completions": _chat,
    "/v1/messages": _messages,
    "/v1/responses": _responses,
}
