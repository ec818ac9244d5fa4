"""Tiny checkpoints with a tower, a tokenizer and a template, and the prompts that transformers makes for them."""

import base64
import io
from types import SimpleNamespace

import torch
import transformers

from tests.support.byte_tokenizer import make_tokenizer
from tests.support.tiny_vision import (
    IMAGE_TOKEN,
    UNIFIED,
    image_processor,
    make_vision_checkpoint,
    model_inputs,
    vision_config,
)

PLACEHOLDER, START, END = "<|image|>", "<|image_start|>", "<|image_end|>"
_TEMPLATE = """\
{%- if tools %}<|im_start|>system
{{ tools | tojson }}<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}
{%- if part.type == 'image' %}IMAGE{% else %}{{ TEXT }}{% endif %}{% endfor %}{% endif %}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
# Each words an image as its family's template does.
TEMPLATES = {
    "qwen3.5": _TEMPLATE.replace("IMAGE", START + PLACEHOLDER + END).replace("TEXT", "part.text"),
    "gemma4": _TEMPLATE.replace("IMAGE", PLACEHOLDER).replace("TEXT", "part.text | trim"),
}
_FAMILY_PROCESSORS = {"qwen3.5": "Qwen3VLProcessor", "gemma4": "Gemma4Processor", UNIFIED: "Gemma4UnifiedProcessor"}


def make_chat_checkpoint(folder, kind, *, weights=True):
    """Returns transformers' model, if it has `weights`."""
    markers = ["<|im_start|>", "<|im_end|>"]
    markers += [f"<|unused{at}|>" for at in range(make_tokenizer(markers=markers).get_vocab_size(), IMAGE_TOKEN)]
    backend = make_tokenizer(markers=[*markers, PLACEHOLDER, START, END, "<|video|>", "<|audio|>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")
    tokenizer.chat_template = TEMPLATES["gemma4" if kind == UNIFIED else kind]
    tokenizer.save_pretrained(folder)
    if weights:
        return make_vision_checkpoint(folder, kind)
    vision_config(kind).save_pretrained(folder)
    image_processor(kind).save_pretrained(folder)
    return None


def file_of(image, file_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, file_format, **options)
    return buffer.getvalue()


def url_of(image):
    return "data:image/png;base64," + base64.b64encode(image if isinstance(image, bytes) else file_of(image)).decode()


def parts_of(*items):
    """A message's content in OpenAI's words, from texts and images."""
    return [
        {"type": "text", "text": each}
        if isinstance(each, str)
        else {"type": "image_url", "image_url": {"url": url_of(each)}}
        for each in items
    ]


def reference_prompt(folder, kind, messages, images, **options):
    """The ids, by the processor's own expansion. The whole processor needs torchvision, for videos."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)
    processor = SimpleNamespace(
        image_processor=image_processor(kind), image_token=PLACEHOLDER, boi_token=START, eoi_token=END
    )
    family = getattr(transformers, _FAMILY_PROCESSORS[kind])
    inputs = processor.image_processor(images, return_tensors="pt")
    first, *rest = text.split(PLACEHOLDER)
    text = first + "".join(family.replace_image_token(processor, inputs, at) + each for at, each in enumerate(rest))
    return tokenizer.encode(text, add_special_tokens=False)


def reference_logprobs(model, kind, prompt, output, images):
    """transformers' logprob of each token of the output."""
    ids = torch.tensor([[*prompt, *output]])
    with torch.no_grad():
        logits = model(input_ids=ids, mm_token_type_ids=(ids == IMAGE_TOKEN).int(), **model_inputs(kind, images)).logits
    return logits[0, len(prompt) - 1 : -1].log_softmax(-1)[range(len(output)), output].tolist()
