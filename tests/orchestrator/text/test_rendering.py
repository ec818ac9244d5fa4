import pytest
from jinja2.exceptions import SecurityError
from transformers import PreTrainedTokenizerFast

from tests.support.tokenizer_kinds import make_kind
from xpuray.text.rendering import render
from xpuray.text.tokenizer import Tokenizer

MESSAGES = [
    {"role": "user", "content": "<é>", "items": 1},
    {"role": "assistant", "content": "b", "reasoning_content": "r", "reasoning": "r"},
]
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"default": None}}}]


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages | tojson }} {{ tools | tojson(indent=1) }} {{ documents }} {{ add_generation_prompt }}",
        "{{ bos_token }} {{ eos_token }} {{ rich }} {{ strftime_now('%%') }} {{ dict(a=1) }}",
        "{% for m in messages %}{{ m.items() | list }} {{ m.get('role') }} {{ m.gone is defined }}{% endfor %}",
        "  {% for m in messages %}\n  {% generation %}{{ m.role }}{% endgeneration %}\n{% break %}{% endfor %}\n",
        {"default": "without", "tool_use": "with"},
    ],
)
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_a_template_sees_what_transformers_would_show_it(template, tools):
    backend = make_kind("qwen", [])
    loaded = PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, bos_token="<s>", eos_token="</s>"
    )
    variables = {"eos_token": "mine", "rich": [object()]}
    options = {"add_generation_prompt": True, "continue_final_message": False, "tools": tools}
    expected = loaded.apply_chat_template(MESSAGES, tokenize=False, **options, **variables)
    assert Tokenizer(loaded).render_chat(MESSAGES, variables, **options) == expected


@pytest.mark.parametrize(
    "expression",
    [
        "messages.append(1)",
        "messages[0].update(a=1)",
        "namespace(update=1).update ~ messages[0].update(a=1)",
        "messages[0].__class__.__base__",
        "'{0.__class__.__base__}'.format(messages[0])",
    ],
)
def test_a_template_stays_in_its_sandbox(expression):
    for _ in range(2):
        with pytest.raises(SecurityError):
            render("{{ " + expression + " }}", MESSAGES, {})
