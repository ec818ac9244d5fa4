"""A source of tokens that spells a given text, for replies that the small model cannot write.

Everything above it is real: the routes, the tokenizer, the template and the parsers.
"""

import asyncio
from collections import deque
from contextlib import contextmanager

import tokenizers

from tests.support.local_server import serve
from xpuray.config.settings import Settings
from xpuray.lora.spool import Spool
from xpuray.supervision.open_images import OpenImages
from xpuray_worker.protocol.messages import Capacity, FetchImage, Output

# ChatML with tools and reasoning, in the formats that the hermes and qwen3 parsers read.
TEMPLATE = """\
{%- if tools %}<|im_start|>system
Call these with <tool_call>{"name": ..., "arguments": ...}</tool_call>:
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think>

</think>

{% endif %}{% endif %}"""


class ScriptedStream:
    """Gives each sequence one token a read, so that a stream is split as finely as it can be."""

    def __init__(self, outputs):
        self._outputs = dict(enumerate(outputs))

    async def read(self, wait_s):
        await asyncio.sleep(0)
        return [(index, outputs.popleft()) for index, outputs in self._outputs.items() if outputs]

    def cancel(self, index):
        self._outputs[index].clear()

    def close(self):
        self._outputs.clear()


class ScriptedService:
    """A `TokenService` that answers every sequence with `reply`, then the end token or, if it is set, `error`."""

    healthy = live = True

    def __init__(self, folder):
        self._tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
        self.reply = ""
        self.error = None
        self.opened = []  # the last request's prompts, each with its `Sampling`
        self.spool = Spool()
        self.images = OpenImages()
        self.tensors = {}  # of the last request's images, by digest
        self.capacity = Capacity(
            max_model_len=4096,
            max_num_seqs=16,
            max_num_batched_tokens=4096,
            block_size=16,
            num_pages=4096,
            vocab_size=self._tokenizer.get_vocab_size(),
        )

    @property
    def prompt(self):
        """The text of the last request's first prompt."""
        return self._tokenizer.decode(list(self.opened[0][0]), skip_special_tokens=False)

    def status(self):
        return {"replicas": [{"fallbacks": []}], "incidents": []}

    def metrics(self):
        return []

    def open(self, sequences):
        self.opened = list(sequences)
        self.tensors = {
            span.digest: self.images.answer(FetchImage(span.digest)).data for span in sequences[0][1].images
        }
        return ScriptedStream([self._script(sampling) for _, sampling in sequences])

    def _script(self, sampling):
        outputs = [Output(0, [token]) for token in self._tokenizer.encode(self.reply, add_special_tokens=False).ids]
        end = Output(0, [self._tokenizer.token_to_id("<|im_end|>")], "stop")
        outputs.append(Output(0, [], "error", error=self.error) if self.error else end)
        del outputs[sampling.max_tokens :]
        outputs[-1].finish_reason = outputs[-1].finish_reason or "length"
        return deque(outputs)


@contextmanager
def serve_scripted(folder, **settings):
    """Yields the service and the server's URL. The model is named "small"."""
    service = ScriptedService(folder)
    given = {"served_model_name": ("small",), "device": "cpu", "chat_template": TEMPLATE} | settings
    with serve(Settings(model=folder, **given), service) as url:
        yield service, url
