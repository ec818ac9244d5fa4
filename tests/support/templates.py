"""Small chat templates, each with the habits of a published family."""

from tests.support.channel_templates import EARLY_GEMMA, GEMMA, HARMONY
from xpuray.errors import RequestError

_TOOLS = "{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}"
_XML_CALLS = (
    "{% for call in m.tool_calls or [] %}<tool_call>\n<function={{ call.function.name }}>\n"
    "{% for key, value in call.function.arguments | items %}<parameter={{ key }}>\n{{ value }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>{% endfor %}"
)
_NO = "{{ raise_exception('Nein.') }}"

# Takes a system turn only at the start, and keeps reasoning only since the user's last turn.
FORGETFUL = (
    _TOOLS + "{% set ns = namespace(query=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set ns.query = loop.index0 %}{% endif %}{% endfor %}"
    "{% for m in messages %}{% if m.role == 'system' and not loop.first %}" + _NO + "{% endif %}"
    "<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.index0 > ns.query %}<think>\n{{ m.reasoning_content }}\n</think>{% endif %}"
    "{{ m.content }}" + _XML_CALLS + "<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)
THREE_EFFORTS = (
    "{% set effort = reasoning_effort | default('xhigh') %}{% if enable_thinking is not false %}"
    "{% if effort not in ('low', 'medium', 'xhigh') %}" + _NO + "{% endif %}Effort: {{ effort }}.{% endif %}"
) + FORGETFUL
# Prints only the last system turn, knows no tools, and cuts the reasoning out of earlier answers.
LAST_SYSTEM_ONLY = (
    "{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | list | last }}"
    "{% for m in messages if m.role in ('user', 'assistant') %}"
    "<{{ m.role }}>{{ m.content.split('</think>')[-1] }}{% endfor %}<assistant>"
)
# Takes one call a turn, and drops the text beside it.
SINGLE_CALLS = (
    _TOOLS + "{% for m in messages %}<{{ m.role }}>{% if m.tool_calls %}"
    "{% if m.tool_calls | length > 1 %}" + _NO + "{% endif %}{% set call = m.tool_calls[0].function %}"
    '{"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}'
    "{% else %}{{ m.content }}{% endif %}{% endfor %}<assistant>"
)
# Wants short ids, reasoning in blocks, and the user and the assistant's answers to take turns.
ALTERNATING = (
    _TOOLS + "{% set ns = namespace(asked=false) %}{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}" + _NO + "{% endif %}"
    "{% if m.role == 'user' or (m.role == 'assistant' and not m.tool_calls) %}"
    "{% if ns.asked == (m.role == 'user') %}" + _NO + "{% endif %}{% set ns.asked = not ns.asked %}{% endif %}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for block in m.content %}"
    "{{ block.text if block.type == 'text' else '[THINK]' + block.thinking + '[/THINK]' }}{% endfor %}{% endif %}"
    "{% for call in m.tool_calls or [] %}{% if call.id | length != 9 %}" + _NO + "{% endif %}"
    "[TOOL_CALLS]{{ call.function.name }}[CALL_ID]{{ call.id }}[ARGS]{{ call.function.arguments | tojson }}"
    "{% endfor %}{{ {'user': '[/INST]', 'tool': '[/TOOL_RESULTS]'}.get(m.role, '</s>') }}{% endfor %}"
)
# Counts a late system turn as the assistant's answer, and so takes only one.
COUNTS_SYSTEM = ALTERNATING.replace("m.role == 'system' and not loop.first", "false").replace(
    "m.role == 'user' or", "m.role == 'user' or (m.role == 'system' and not loop.first) or"
)
NO_SYSTEM = (
    "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}" + _NO + "{% endif %}"
    "<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
)
UNKNOWN_CALLS = (
    _TOOLS + "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<run {{ call.function.name }} {{ call.function.arguments | tojson }}>{% endfor %}{% endfor %}<assistant>"
)
TEMPLATES = {
    "forgetful": FORGETFUL,
    "three-efforts": THREE_EFFORTS,
    "last-system-only": LAST_SYSTEM_ONLY,
    "single-calls": SINGLE_CALLS,
    "alternating": ALTERNATING,
    "counts-system": COUNTS_SYSTEM,
    "no-system": NO_SYSTEM,
    "unknown-calls": UNKNOWN_CALLS,
    "gemma": GEMMA,
    "early-gemma": EARLY_GEMMA,
    "harmony": HARMONY,
}


def renderer(template):
    """What `find_dialect` takes, without a tokenizer."""
    from transformers.utils.chat_template_utils import render_jinja_template

    def render(messages, tools, variables):
        given = {"add_generation_prompt": True, "bos_token": "<s>", "eos_token": "</s>", **variables}
        try:
            return render_jinja_template([messages], tools, chat_template=template, **given)[0][0]
        except Exception as error:
            raise RequestError(str(error)) from None

    return render
