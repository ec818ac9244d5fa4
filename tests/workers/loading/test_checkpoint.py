import hashlib
import json
import os
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save

from tests.support.tiny_models import QWEN3_5, SHAPE
from xpuray_worker.config import ConfigError
from xpuray_worker.loading.checkpoint import INDEX_FILE, find_tensor, locate, read_config, tensor_files

COMMIT = "c" * 40


def tensors(*names):
    return save({name: np.zeros(64, np.float32) for name in names})


def index(**weight_map):
    return json.dumps({"weight_map": weight_map}).encode()


WORDS = b'{"model": {}}'
SMALL = {"config.json": b'{"model_type": "llama"}', "tokenizer.json": WORDS, "chat_template.jinja": b"{{ messages }}"}
SHARDS = {"one.safetensors": tensors("a"), "two.safetensors": tensors("b")}
SHARDED = {**SMALL, **SHARDS, INDEX_FILE: index(a="one.safetensors", b="two.safetensors")}
UNWANTED = {"consolidated.safetensors": tensors("x"), "original/model.safetensors": tensors("y"), "model.bin": b"z"}
LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 1}
HEAD = tensors("mtp.norm.weight")
HYBRID = json.dumps(SHAPE | QWEN3_5 | {"mtp_num_hidden_layers": 1}).encode()
HEADED = SMALL | SHARDS | {"config.json": HYBRID, "head.safetensors": HEAD}
SEEING = json.dumps({"model_type": "gemma4", "text_config": {}, "vision_config": {}}).encode()
REPOSITORIES = {
    "chatty": SHARDED | {"generation_config.json": b"{}", "hf_quant_config.json": b"{}"},
    "embedder": SMALL | {"modules.json": b"[]", "1_Pooling/config.json": b"{}", "sentence_bert_config.json": b"{}"},
    "llamacpp": {"config.json": b"{}", "Q4_K_M/model-00001-of-00002.gguf": b"GGUF"},
    "wordless": {"config.json": json.dumps(LLAMA).encode(), "model.safetensors": tensors("a")},
    "adapter": {"adapter_config.json": b"{}", "adapter_model.safetensors": tensors("a")},
    "sharded": SHARDED | UNWANTED,
    "single": SMALL | UNWANTED | {"model.safetensors": tensors("a")},
    "pickled": SMALL | {"pytorch_model.bin": b"z"},
    "gated": SMALL,
    "headed": HEADED | {INDEX_FILE: index(a="one.safetensors", **{"mtp.norm.weight": "head.safetensors"})},
    "seeing": SHARDED
    | {"config.json": SEEING, INDEX_FILE: index(a="one.safetensors", **{"model.vision_tower.b": "two.safetensors"})},
    "head-put-back": HEADED | {INDEX_FILE: index(a="one.safetensors"), "model-mtp.safetensors": HEAD},
    "small": {"config.json": json.dumps(LLAMA).encode(), "model.safetensors": tensors("a")},
    "tokenizer": {"tokenizer.json": b"{}"},
}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    return str(folder)


def test_a_folder_is_its_own_location_and_only_indexed_files_count(tmp_path):
    assert locate(write(tmp_path, SHARDED | UNWANTED), None, weights=True) == tmp_path
    assert read_config(tmp_path) == {"model_type": "llama"}
    assert tensor_files(tmp_path) == {"a": tmp_path / "one.safetensors", "b": tmp_path / "two.safetensors"}


def test_a_tensor_is_found_by_its_canonical_name_and_unread_parts_need_no_file(tmp_path):
    norm, unread = "model.language_model.norm.weight", ("mtp.norm.weight", "model.visual.merger.norm.weight")
    weight_map = {norm: "one.safetensors"} | dict.fromkeys(unread, "absent.safetensors")
    write(tmp_path, {"one.safetensors": tensors(norm, *unread), INDEX_FILE: index(**weight_map)})
    assert find_tensor(tmp_path, "model.norm.weight") == (tmp_path / "one.safetensors", norm)
    assert find_tensor(tmp_path, "mtp.norm.weight") is None


def test_the_file_that_autogptq_names_is_read(tmp_path):
    side = b'{"model_file_base_name": "gptq_model-4bit-128g"}'
    write(tmp_path, {"quantize_config.json": side, "gptq_model-4bit-128g.safetensors": tensors("a")})
    assert tensor_files(tmp_path) == {"a": tmp_path / "gptq_model-4bit-128g.safetensors"}


def test_a_folder_needs_no_weights_unless_they_are_asked_for(tmp_path):
    assert locate(write(tmp_path, SMALL), None, weights=False) == tmp_path


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "no config.json"),
        ({"config.json": b"{"}, "cannot be read as JSON"),
        ({"config.json": b"[]"}, "JSON object"),
        (SMALL, "neither model.safetensors.*--load-format dummy"),
        (REPOSITORIES["pickled"], "only pickled weights"),
        (SMALL | {"model.safetensors": tensors("a")[:-8]}, "model.safetensors is truncated"),
        (SMALL | {"model.safetensors": b""}, "model.safetensors is truncated"),
        (SHARDED | {INDEX_FILE: index(a="three.safetensors")}, "three.safetensors is missing"),
        (SHARDED | {INDEX_FILE: index(a="../one.safetensors")}, "other folders"),
        (SHARDED | {INDEX_FILE: b"{}"}, "no weight_map"),
    ],
)
def test_a_broken_folder_is_refused_with_the_cause(tmp_path, files, cause):
    with pytest.raises(ConfigError, match=cause):
        locate(write(tmp_path, files), None, weights=True)


def test_a_missing_folder_a_file_and_a_revision_of_a_folder_are_refused(tmp_path):
    folder = write(tmp_path, SMALL)
    with pytest.raises(ConfigError, match="no folder"):
        locate(f"{folder}/absent", None, weights=False)
    with pytest.raises(ConfigError, match="is a file"):
        locate(f"{folder}/config.json", None, weights=False)
    with pytest.raises(ConfigError, match="--revision"):
        locate(folder, "v2", weights=False)


def test_gguf_is_refused_by_name_however_it_is_given(tmp_path):
    folder = write(tmp_path, {"config.json": b"{}", "model.Q4_K_M.gguf": b"GGUF", "sha256-0a": b"GGUF"})
    names = ("acme/model-GGUF:Q4_K_M", "acme/model:UD-IQ4_XS", "acme/model/file.gguf")
    for model in (folder, f"{folder}/model.Q4_K_M.gguf", f"{folder}/sha256-0a", *names):
        with pytest.raises(ConfigError, match=r"GGUF is not supported. Serve .*safetensors"):
            locate(model, None, weights=False)
    assert locate(write(tmp_path, SHARDED), None, weights=True) == tmp_path


@pytest.mark.parametrize("closed", ["two.safetensors", "config.json", INDEX_FILE, "."])
def test_what_may_not_be_read_is_not_called_damaged(closed):
    with tempfile.TemporaryDirectory() as folder:  # tmp_path is closed to other users
        Path(write(Path(folder), SHARDED)).chmod(0o755)
        Path(folder, closed).chmod(0)
        user = os.geteuid()
        os.seteuid(user or 65534)  # root reads anything
        try:
            with pytest.raises(ConfigError, match="permission denied") as refusal:
                locate(folder, None, weights=True)
        finally:
            os.seteuid(user)
    assert str(Path(folder, closed)) in str(refusal.value)
    assert "fetch" not in str(refusal.value).lower()


class HubHandler(BaseHTTPRequestHandler):
    """The three routes of the hub that a download uses, for the repositories of the owner "acme"."""

    def do_GET(self):
        self.server.requests.append(self.path)
        _, name, route, revision, *rest = [*self.path.partition("?")[0].removeprefix("/api/models").split("/")[1:], ""]
        files = REPOSITORIES.get(name)
        if files is None:
            self.answer(404, error="RepoNotFound")
        elif revision not in ("main", COMMIT):
            self.answer(404, error="RevisionNotFound")
        elif route == "revision":
            info = {"id": f"acme/{name}", "sha": COMMIT, "siblings": [{"rfilename": path} for path in files]}
            self.answer(200, json.dumps(info).encode())
        elif route == "tree":
            tree = [{"type": "file", "path": path, "size": len(body), "oid": oid(body)} for path, body in files.items()]
            self.answer(200, json.dumps(tree).encode())
        elif name == "gated":
            self.answer(403, error="GatedRepo")
        elif "/".join(rest[:-1]) not in files:
            self.answer(404, error="EntryNotFound")
        else:
            self.answer(200, files["/".join(rest[:-1])])

    do_HEAD = do_GET

    def answer(self, status, body=b"", error=None):
        self.send_response(status)
        headers = {"X-Error-Code": error} if error else {"X-Repo-Commit": COMMIT, "ETag": f'"{oid(body)}"'}
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def oid(body):
    return hashlib.sha1(body).hexdigest()


# The hub's client reads its address once, when it is imported.
LOCATE_PROGRAM = """
import json, sys
from xpuray_worker.loading.checkpoint import locate
from xpuray_worker.config import ConfigError
model, revision, weights = json.loads(sys.argv[1])
try:
    print(locate(model, revision, weights=weights))
except ConfigError as error:
    print("refused:", error)
assert not {"torch", "transformers"} & set(sys.modules)
"""


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        inherited = {name: value for name, value in os.environ.items() if not name.upper().endswith("_PROXY")}
        environment = {name: value for name, value in inherited.items() if not name.startswith(("HF_", "HUGGING"))}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}

        def run(model, revision=None, weights=True, **variables):
            server.requests = []
            command = [sys.executable, "-c", LOCATE_PROGRAM, json.dumps([model, revision, weights])]
            return subprocess.check_output(command, env=environment | variables, text=True, timeout=60).strip()

        def run_program(program):
            server.requests = []
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            return subprocess.run([sys.executable, "-c", program], env=environment, timeout=60, **pipes).stdout

        server.locate, server.run = run, run_program
        yield server
        server.shutdown()


def names_in(folder):
    return {str(path.relative_to(folder)) for path in Path(folder).rglob("*")}


def test_the_hub_gives_only_what_is_needed_and_a_whole_snapshot_needs_no_network(hub):
    folder = hub.locate("acme/sharded", weights=False)
    assert names_in(folder) == {*SMALL, INDEX_FILE}
    assert (hub.locate("acme/sharded", weights=False), hub.requests) == (folder, [])
    assert names_in(hub.locate("acme/sharded")) == set(SHARDED)
    assert (hub.locate("acme/sharded"), hub.requests) == (folder, [])

    Path(folder, "two.safetensors").unlink()
    assert names_in(hub.locate("acme/sharded")) == set(SHARDED)


def test_a_cache_that_was_filled_file_by_file_is_completed_at_its_own_commit(hub):
    given = ["config.json", "tokenizer.json", INDEX_FILE, *SHARDS]
    hub.run(f"from huggingface_hub import hf_hub_download as get\nfor name in {given}: get('acme/chatty', name)")
    assert names_in(hub.locate("acme/chatty", HF_HUB_OFFLINE="1")) == set(given)

    folder = hub.locate("acme/chatty")
    assert names_in(folder) == set(REPOSITORIES["chatty"])
    assert not [path for path in hub.requests if "main" in path or ".safetensors" in path]
    assert (hub.locate("acme/chatty"), hub.requests) == (folder, [])


def test_an_embedders_small_files_come_with_it_and_it_does_not_go_on_without_them(hub):
    folder = hub.locate("acme/embedder", weights=False)
    assert names_in(folder) == {*REPOSITORIES["embedder"], "1_Pooling"}
    Path(folder, "modules.json").unlink()
    assert hub.locate("acme/embedder", weights=False, HF_HUB_OFFLINE="1").startswith("refused:")


def test_a_missing_tokenizer_is_found_before_the_weights_are_fetched(hub):
    printed = hub.run("""
from xpuray.cli import main
from xpuray.serve.preflight import check_model
from xpuray.config.settings import parse_settings
print("status", main(["plan", "acme/wordless", "--cards", "1xB60"]))
check_model(parse_settings({"model": "acme/wordless"}), fetch_weights=True)
""")
    assert printed.count("has no tokenizer") == 2
    assert "status 0" not in printed
    assert not [path for path in hub.requests if "safetensors" in path]


def test_the_download_folder_takes_the_model_the_tokenizer_and_the_adapters(hub, tmp_path):
    values = {"model": "acme/wordless", "tokenizer": "acme/single", "download_dir": str(tmp_path / "mine")}
    values |= {"enable_lora": True, "lora_modules": ["a=acme/adapter"]}
    printed = hub.run(f"""
from xpuray.lora.registry import find_modules
from xpuray.serve.preflight import check_model
from xpuray.config.settings import parse_settings
from xpuray_worker.running.structured_output.vocabulary import Vocabulary
settings = parse_settings({values})
check_model(settings, fetch_weights=True)
find_modules(settings)
Vocabulary(settings.engine_config("cpu"), 8).preload()
print("done")
""")
    assert printed.endswith("done\n"), printed
    fetched = {(path.parts[-4], path.name) for path in tmp_path.glob("mine/*/snapshots/*/*")}
    assert fetched >= {
        ("models--acme--wordless", "model.safetensors"),
        ("models--acme--single", "tokenizer.json"),
        ("models--acme--adapter", "adapter_model.safetensors"),
    }
    assert not list(tmp_path.glob("hub/models--*"))


def test_a_repository_may_hold_only_a_tokenizer(hub):
    assert names_in(hub.locate("acme/tokenizer", weights=False)) == {"tokenizer.json"}


def test_a_single_file_comes_without_the_copies_beside_it(hub):
    assert names_in(hub.locate("acme/single")) == {*SMALL, "model.safetensors"}


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ("acme/absent", {}, "no folder or hub model acme/absent"),
        ("acme/llamacpp", {"weights": False}, "only as GGUF"),
        ("acme/gated", {}, "is gated"),
        ("acme/single", {"revision": "v9"}, "no revision 'v9'"),
        ("acme/pickled", {}, "only safetensors are loaded"),
        ("acme/single", {"HF_HUB_OFFLINE": "1"}, "could not be downloaded"),
        ("models/of/mine", {}, "neither a folder nor a hub name"),
    ],
)
def test_what_the_hub_cannot_give_is_refused_with_the_cause(hub, model, options, cause):
    answer = hub.locate(model, **options)
    assert answer.startswith("refused:")
    assert cause in answer


@pytest.mark.slow
def test_a_drafters_files_are_downloaded_with_the_model_and_only_if_it_is_used(hub, tmp_path):
    cases = {
        "indexed": {"model": "acme/headed"},
        "beside": {"model": "acme/head-put-back"},
        "off": {"model": "acme/headed", "spec_method": "ngram"},
        "named": {"model": "acme/wordless", "speculative_model": "acme/small"},
        "unlike": {"model": "acme/head-put-back", "speculative_model": "acme/small"},
    }
    printed = hub.run(f"""
from xpuray.serve.preflight import check_model
from xpuray.config.settings import parse_settings
for name, values in {cases}.items():
    settings = parse_settings(values | dict(download_dir="{tmp_path}/" + name))
    check_model(settings, fetch_weights=True, needs_tokenizer=False)
print("done")
""")
    assert printed.endswith("done\n"), printed

    def fetched(case):
        paths = tmp_path.glob(f"{case}/*/snapshots/*/*.safetensors")
        return {f"{path.parts[-4].removeprefix('models--acme--')}/{path.stem}" for path in paths}

    assert fetched("indexed") == {"headed/one", "headed/head"} and fetched("off") == {"headed/one"}
    assert fetched("beside") == fetched("unlike") == {"head-put-back/one", "head-put-back/model-mtp"}
    assert fetched("named") == {"wordless/model", "small/model"}


@pytest.mark.slow
def test_a_vision_tower_s_files_are_downloaded_only_if_it_is_wanted(hub):
    printed = hub.run("""
from xpuray_worker.config import EngineConfig
from xpuray_worker.device import Device
from xpuray_worker.engine.tower_choice import TowerChoice
from xpuray_worker.loading.checkpoint import locate, read_config
for settings in ({"language_model_only": True}, {"limit_mm_per_prompt": {"image": 0}}, {}):
    folder = locate("acme/seeing", None, weights=True)
    TowerChoice(EngineConfig(model="acme/seeing", **settings), folder, read_config(folder), Device())
    print("files:", *sorted(path.stem for path in folder.glob("*.safetensors")))
""")
    assert [line for line in printed.splitlines() if line.startswith("files:")] == [
        *["files: one"] * 2,
        "files: one two",
    ], printed
