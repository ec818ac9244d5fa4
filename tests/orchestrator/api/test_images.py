"""What the engine is given for a request with images, against transformers' templates and image processors."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import anthropic
import httpx
import openai
import pytest
import torch
from msgspec.structs import replace
from PIL import Image
from safetensors.torch import load, save_file

from tests.support.image_chats import (
    END,
    PLACEHOLDER,
    START,
    TEMPLATES,
    file_of,
    make_chat_checkpoint,
    parts_of,
    reference_prompt,
    url_of,
)
from tests.support.scripted import TEMPLATE, serve_scripted
from tests.support.tiny_models import SHAPE
from tests.support.tiny_vision import IMAGE_TOKEN, UNIFIED, processed, random_image
from xpuray.config.settings import LoraModule
from xpuray.images import loader
from xpuray.supervision import open_images
from xpuray_worker.protocol.messages import FetchImage

FIRST, SECOND = random_image(24, 40), random_image(50, 30, 1)
CALL = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
LOOP = [
    {"role": "user", "content": [{"type": "text", "text": "Is "}, {"type": "image"}, {"type": "text", "text": " it?"}]},
    {"role": "assistant", "content": "", "tool_calls": [CALL | {"function": {"name": "look", "arguments": {}}}]},
    {"role": "tool", "content": [{"type": "text", "text": "Seen:"}, {"type": "image"}]},
]
CHAT_LOOP = [
    {"role": "user", "content": parts_of("Is ", FIRST, " it?")},
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c", "content": parts_of("Seen:", SECOND)},
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = {kind: str(tmp_path_factory.mktemp("seeing")) for kind in (*TEMPLATES, UNIFIED)}
    for kind, folder in folders.items():
        make_chat_checkpoint(folder, kind, weights=False)
    return folders


@contextmanager
def serving(folders, kind="qwen3.5", max_image_tokens=70, **settings):
    with serve_scripted(folders[kind], **{"chat_template": None} | settings) as (service, url):
        service.capacity = replace(service.capacity, max_image_tokens=max_image_tokens)
        with httpx.Client(base_url=url, trust_env=False, timeout=60) as service.http:
            service.kind, service.url = kind, url
            yield service


@pytest.fixture(scope="module", params=[*TEMPLATES, pytest.param(UNIFIED, marks=pytest.mark.slow)])
def server(folders, request):
    with serving(folders, request.param) as service:
        yield service


@pytest.fixture
def decodes(monkeypatch):
    seen, decode = [], loader.decode
    monkeypatch.setattr(loader, "decode", lambda file: seen.append(file) or decode(file))
    return seen


def ask(server, *items, headers=None, **fields):
    body = {"messages": [{"role": "user", "content": parts_of(*items)}], **fields}
    return server.http.post("/v1/chat/completions", json=body, headers=headers)


def spans_of(server, *items, **fields):
    ask(server, *items, **fields).raise_for_status()
    return server.opened[0][1].images


def refusal(reply, status=400):
    assert reply.status_code == status, reply.text
    return reply.json()["error"]["message"]


def by_chat(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="k", http_client=server.http)
    count = server.http.post("/tokenize", json={"messages": CHAT_LOOP}).json()["count"]
    return count, client.chat.completions.create(model="small", messages=CHAT_LOOP).usage.prompt_tokens


def by_messages(server):
    def blocks(text, image):
        source = {"type": "base64", "media_type": "image/png", "data": url_of(image).partition(",")[2]}
        return [{"type": "text", "text": text}, {"type": "image", "source": source}]

    messages = [
        {"role": "user", "content": [*blocks("Is ", FIRST), {"type": "text", "text": " it?"}]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": blocks("Seen:", SECOND)}]},
    ]
    with anthropic.Anthropic(base_url=server.url, api_key="k") as client:
        count = client.messages.count_tokens(model="small", messages=messages).input_tokens
        return count, client.messages.create(model="small", messages=messages, max_tokens=4).usage.input_tokens


def by_responses(server):
    def parts(text, image):
        return [{"type": "input_text", "text": text}, {"type": "input_image", "image_url": url_of(image)}]

    items = [
        {"role": "user", "content": [*parts("Is ", FIRST), {"type": "input_text", "text": " it?"}]},
        {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": parts("Seen:", SECOND)},
    ]
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="k") as client:
        return (client.responses.create(model="small", input=items).usage.input_tokens,)


@pytest.mark.parametrize("send", [by_chat, by_messages, by_responses])
def test_each_protocol_gives_the_tokens_and_pixels_of_transformers(folders, server, send):
    expected = reference_prompt(folders[server.kind], server.kind, LOOP, [FIRST, SECOND])
    assert set(send(server)) == {len(expected)}
    [(prompt, sampling)] = server.opened
    assert list(prompt) == expected
    covered = [place for span in sampling.images for place in range(span.start, span.start + span.length)]
    assert covered == [place for place, token in enumerate(expected) if token == IMAGE_TOKEN]
    for span, image in zip(sampling.images, (FIRST, SECOND), strict=True):
        tensors, grid = processed(server.kind, image)
        assert span.grid == grid
        torch.testing.assert_close(load(server.tensors[span.digest]), tensors, rtol=0, atol=0)


def test_a_typed_placeholder_is_no_image(server):
    typed = START + PLACEHOLDER + END
    assert spans_of(server, typed) == ()
    [plain] = spans_of(server, "abc", FIRST, "abc")
    assert spans_of(server, typed, FIRST, PLACEHOLDER * 3) == (plain,)


def test_images_that_differ_in_a_pixel_or_only_in_shape_have_other_digests(server):
    changed = FIRST.copy()
    changed.putpixel((9, 9), (0, 0, 0))
    spans = spans_of(
        server, FIRST, changed, Image.new("RGB", (24, 40)), Image.new("RGB", (40, 24)), file_of(FIRST, "BMP")
    )
    assert len({span.digest for span in spans}) == 4 and spans[0].digest == spans[-1].digest


def test_a_history_is_decoded_once_for_each_key_and_salt(folders, decodes):
    one, other = ({"authorization": f"Bearer {key}"} for key in ("one", "other"))
    with serving(folders, api_key=("one", "other")) as server:
        [first] = spans_of(server, FIRST, headers=one)
        assert spans_of(server, FIRST, "And", SECOND, headers=one)[0] == first and len(decodes) == 2
        apart = [*spans_of(server, FIRST, headers=other), *spans_of(server, FIRST, headers=one, cache_salt="s")]
        assert len(decodes) == 4 and len({span.digest for span in (first, *apart)}) == 3


def test_an_open_request_can_give_its_tensors_after_the_cache_dropped_them(folders, monkeypatch, decodes):
    monkeypatch.setattr(loader, "MAX_TENSOR_BYTES", 1)
    with serving(folders) as server:
        [span] = spans_of(server, FIRST)
    torch.testing.assert_close(load(server.tensors[span.digest]), processed("qwen3.5", FIRST)[0])
    assert len(decodes) == 2 and server.images.answer(FetchImage(span.digest)).data == b""


@pytest.mark.parametrize("kind", TEMPLATES)
def test_no_image_has_more_tokens_than_the_engine_takes(folders, kind):
    images = [random_image(*size) for size in ((90, 70), (2, 400), (400, 2), (3, 5))]
    with serving(folders, kind) as server:
        for most in (1, 3, 20):
            server.capacity = replace(server.capacity, max_image_tokens=most)
            spans = spans_of(server, *images)
            assert all(0 < span.length == span.grid[0] * span.grid[1] <= most for span in spans)
        assert spans[0].grid == (5, 3)


@pytest.mark.parametrize(
    ("kind", "sizes", "num_tokens"), [("qwen3.5", {"max_pixels": 1024}, 16), ("gemma4", {"max_soft_tokens": 140}, 121)]
)
def test_the_operator_may_set_the_size(folders, kind, sizes, num_tokens):
    with serving(folders, kind, 1000, mm_processor_kwargs=sizes) as server:
        assert spans_of(server, random_image(64, 64))[0].length == num_tokens


@pytest.mark.parametrize(
    "template",
    [TEMPLATE, TEMPLATES["qwen3.5"].replace("part.type == 'image'", "part.type == 'image' and message.role == 'user'")],
    ids=["knows no parts", "loses those of tools"],
)
def test_a_template_that_would_lose_an_image_gets_it_in_the_text(folders, template):
    with serving(folders, chat_template=template) as server:
        by_chat(server)
        assert list(server.opened[0][0]) == reference_prompt(folders["qwen3.5"], "qwen3.5", LOOP, [FIRST, SECOND])


def test_the_processors_config_may_be_in_either_file_or_in_none_but_not_damaged(folders, tmp_path):
    folder = shutil.copytree(folders["qwen3.5"], tmp_path / "copy")
    stated = json.loads((folder / "preprocessor_config.json").read_text())
    (folder / "preprocessor_config.json").unlink()
    for config, mean in (({"image_processor": stated}, [0.4, 0.5, 0.6]), ({}, [0.5] * 3)):
        (folder / "processor_config.json").write_text(json.dumps(config))
        with serving({"qwen3.5": str(folder)}) as server:
            [span] = spans_of(server, FIRST)
        assert load(server.tensors[span.digest])["image_mean"].tolist() == pytest.approx(mean)
    (folder / "preprocessor_config.json").write_text("{")
    with serving({"qwen3.5": str(folder)}) as server:
        assert "processor could not be loaded" in refusal(ask(server, FIRST))


def test_a_processor_that_cannot_be_imported_is_a_fallback_that_refuses_only_images(folders, monkeypatch, caplog):
    def broken(*_):
        raise ImportError("Could not import module") from RuntimeError("operator torchvision::nms does not exist")

    monkeypatch.setattr(loader, "Processor", broken)
    with serving(folders) as server:
        assert refusal(ask(server, FIRST)).startswith("Could not process image. The image processor could not")
        assert ask(server, "Hi").status_code == 200
        [replica] = server.http.get("/status").json()["replicas"]
    assert "torchvision::nms" in " ".join(replica["fallbacks"]) and "torchvision::nms" in caplog.text


def test_a_reply_that_has_begun_goes_on_after_an_image(server):
    messages = [{"role": "user", "content": parts_of(FIRST)}, {"role": "assistant", "content": "It is"}]
    server.http.post("/v1/chat/completions", json={"messages": messages, "continue_final_message": True})
    assert server.prompt.endswith(f"{PLACEHOLDER}{END}<|im_end|>\n<|im_start|>assistant\nIt is")


def test_truncation_moves_images_and_never_cuts_one(server):
    _, last = spans_of(server, FIRST, "between", SECOND)
    kept = len(server.opened[0][0]) - last.start
    assert spans_of(server, FIRST, "between", SECOND, truncate_prompt_tokens=kept + 2) == (replace(last, start=2),)
    assert "cut through" in refusal(ask(server, FIRST, "between", SECOND, truncate_prompt_tokens=kept - 1))


def test_a_bad_image_is_named_by_its_place_and_the_log_holds_none_of_it(server, caplog):
    broken = file_of(FIRST)[:500]
    message = refusal(ask(server, FIRST, broken))
    assert message.startswith("Could not process image") and "Image 2 of 2" in message
    assert url_of(broken)[30:60] not in message + caplog.text
    system = [{"role": "system", "content": parts_of(FIRST)}, {"role": "user", "content": "Hi"}]
    assert "Only a user's" in refusal(server.http.post("/v1/chat/completions", json={"messages": system}))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"max_image_tokens": 0}, "left out at start-up"),
        ({"max_image_tokens": 0, "language_model_only": True}, "--language-model-only"),
        ({"limit_mm_per_prompt": {"image": 1}}, "2 images, and the limit is 1"),
    ],
)
def test_images_that_cannot_be_served_are_refused_before_any_decode(folders, decodes, settings, words):
    with serving(folders, **settings) as server:
        assert words in refusal(ask(server, FIRST, SECOND)) and not decodes


def test_the_pixels_of_a_request_and_the_bytes_of_all_are_bounded(server, monkeypatch):
    monkeypatch.setattr(loader, "MAX_TOTAL_PIXELS", 2000)
    assert "2,000 pixels in all" in refusal(ask(server, FIRST, SECOND))
    monkeypatch.setattr(open_images, "MAX_HELD_BYTES", 10)
    with server.images.holding([loader.Image(b"", (1, 1), 1, 5, bytes)]):
        assert "Open requests" in refusal(ask(server, FIRST), 429)
    assert ask(server, FIRST).status_code == 200


def test_a_slow_decode_holds_up_no_other_request_and_its_queue_is_bounded(folders, monkeypatch):
    began, may_end, decode = threading.Event(), threading.Event(), loader.decode
    monkeypatch.setattr(loader, "MAX_WAITING", 1)
    with serving(folders) as server, ThreadPoolExecutor(1) as client:
        known = spans_of(server, FIRST)
        monkeypatch.setattr(loader, "decode", lambda file: began.set() or (may_end.wait(30) and decode(file)))
        slow = client.submit(ask, server, SECOND)
        assert began.wait(30)
        assert spans_of(server, "Hi") == () and spans_of(server, FIRST) == known
        assert "waiting for their images" in refusal(ask(server, random_image(8, 8)), 429)
        may_end.set()
        assert slow.result().status_code == 200


def test_a_file_is_read_again_for_each_request(folders, tmp_path):
    content = [{"type": "image_url", "image_url": {"url": (path := tmp_path / "screen.png").as_uri()}}]
    with serving(folders, allowed_local_media_path=str(tmp_path)) as server:
        for image in (FIRST, SECOND):
            image.save(path)
            server.http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": content}]})
            assert server.opened[0][1].images == spans_of(server, image)


def test_an_adapter_that_changes_the_tower_serves_text_and_refuses_images(folders, tmp_path):
    adapters = {"untrained": tmp_path / "a", "trained": tmp_path / "b"}
    for in_tower, folder in enumerate(adapters.values()):
        folder.mkdir()
        (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2}))
        modules = {"language_model.layers.0.mlp.up_proj": (96, SHAPE["intermediate_size"], 1)}
        modules["visual.blocks.0.attn.proj"] = 48, 48, in_tower
        tensors = {}
        for module, (inputs, outputs, value) in modules.items():
            tensors[f"base_model.model.model.{module}.lora_A.weight"] = torch.ones(2, inputs)
            tensors[f"base_model.model.model.{module}.lora_B.weight"] = value * torch.ones(outputs, 2)
        save_file(tensors, folder / "adapter_model.safetensors")
    modules = tuple(LoraModule(name=name, path=str(folder)) for name, folder in adapters.items())
    with serving(folders, enable_lora=True, lora_modules=modules, load_format="dummy") as server:
        assert spans_of(server, FIRST, "Well?", model="untrained")
        assert ask(server, "Well?", model="trained").status_code == 200
        assert "changes the vision tower" in refusal(ask(server, FIRST, "Well?", model="trained"))
