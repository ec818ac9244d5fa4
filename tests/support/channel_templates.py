"""Small templates with the habits of Gemma 4's and gpt-oss's, and a tokenizer that has their markers."""

import shutil

import tokenizers

_NO = "{{ raise_exception('Nein.') }}"

GEMMA_TOKENS = ["<|turn>", "<turn|>", "<|channel>", "<channel|>", '<|"|>', "<|think|>"]
GEMMA_TOKENS += ["<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"]
HARMONY_TOKENS = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"]

# Shows a few keywords of a schema. Results stand inside the model's turn, and the text beside calls stands behind them.
GEMMA = (
    '{% macro value(x) %}{% if x is string %}<|"|>{{ x }}<|"|>{% elif x is mapping %}{{ "{" }}'
    '{% for k, v in x | dictsort %}{{ k }}:{{ value(v) }}{{ "," * (not loop.last) }}{% endfor %}}'
    '{% elif x is sequence %}[{% for v in x %}{{ value(v) }}{{ "," * (not loop.last) }}{% endfor %}]'
    "{% else %}{{ x | tojson }}{% endif %}{% endmacro %}"
    "{% macro shown(x) %}({{ x.type }} {{ x.description }} {{ x.enum }} {{ x.nullable }}"
    "{% if x['items'] is mapping %}{{ shown(x['items']) }}{% endif %}"
    "{% for k, v in x.properties | items %}{{ k }}{{ shown(v) }}{% endfor %}){% endmacro %}"
    "<|turn>system\n{% if enable_thinking %}<|think|>{% endif %}{% for tool in tools or [] %}"
    "{{ tool.function.name }} {{ tool.function.description }}{{ shown(tool.function.parameters) }}{% endfor %}<turn|>"
    "{% set ns = namespace(query=0, open=false, waits=false) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set ns.query = loop.index0 %}{% endif %}{% endfor %}"
    "{% for m in messages %}{% if m.role == 'assistant' %}{% if not ns.open %}<|turn>model\n{% endif %}"
    "{% if m.reasoning and loop.index0 > ns.query %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}"
    "{% for call in m.tool_calls or [] %}"
    "<|tool_call>call:{{ call.function.name }}{{ value(call.function.arguments) }}<tool_call|>{% endfor %}"
    "{% for call in m.tool_calls or [] %}{% for r in messages if r.tool_call_id == call.id %}"
    "<|tool_response>{{ value(r.content) }}<tool_response|>{% endfor %}{% endfor %}{{ m.content }}"
    "{% set ns.open, ns.waits = true, m.tool_calls is defined %}"
    "{% if m.content and (m.tool_calls or not (loop.nextitem and loop.nextitem.role == 'assistant')) %}"
    "<turn|>{% endif %}"
    "{% elif m.role != 'tool' %}<|turn>{{ m.role }}\n{{ m.content }}<turn|>{% set ns.open, ns.waits = false, false %}"
    "{% endif %}{% endfor %}"
    "{% if add_generation_prompt and not ns.waits %}<|turn>model\n{% if not enable_thinking %}"
    "<|channel>thought\n<channel|>{% endif %}{% elif ns.waits and enable_thinking %}<|channel>thought\n{% endif %}"
)
# Ends the turn after any text, and skips a parameter that is named like a keyword.
EARLY_GEMMA = GEMMA.replace("(m.tool_calls or not (loop.nextitem and loop.nextitem.role == 'assistant'))", "true")
EARLY_GEMMA = EARLY_GEMMA.replace("x.properties | items", "x.properties | items if k != 'type'")

# Prints any effort, only the first call and the first system turn, and a parameter's type and description alone.
# Text beside a call is analysis to it, and goes once an answer follows.
# It refuses text beside both reasoning and a call, a quoted header, and a default of choices that is not text.
HARMONY = (
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort | default('medium') }}\n"
    "{% if messages[0].role in ('system', 'developer') %}{{ messages[0].content }}{% endif %}"
    "{% for tool in tools or [] %}{{ tool.function.name }} {{ tool.function.description }}"
    "{% for k, v in tool.function.parameters.properties | items %}({{ k }} {{ v.type }} {{ v.description }} "
    "{{ v.enum }}{% if v.enum and v.default is defined %}{{ ' ' + v.default }}{% endif %}){% endfor %}"
    "{% endfor %}<|end|>"
    "{% for m in messages %}{% if m.role == 'assistant' %}"
    "{% if '<|channel|>final<|message|>' in m.content ~ m.thinking %}" + _NO + "{% endif %}"
    "{% if m.tool_calls %}{% if m.content and m.thinking %}" + _NO + "{% elif (m.content or m.thinking) and not "
    "messages[loop.index:] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') | list %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>{% endif %}"
    "<|start|>assistant to=functions.{{ m.tool_calls[0].function.name }}<|channel|>commentary json<|message|>"
    "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
    "{% else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% elif m.role in ('user', 'tool') %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)


def with_special_tokens(model, folder, tokens):
    """A copy of the model without its weights."""
    shutil.copytree(model, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(tokens)
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)
