import pytest

from xpuray.cli import parse_arguments
from xpuray.config.flags import settings_from
from xpuray.config.settings import Settings
from xpuray_worker.config import ConfigError

CLEAN = """\
max-model-len: 32000
kv-cache-memory-bytes: 24000000000
gpu-memory-utilization: 0.85
enforce-eager: true
served-model-name: [café]
hf-overrides:
  rope_theta: 1000000.0
default-chat-template-kwargs:
  enable_thinking: false
"""
MEANING = Settings(
    model="m",
    max_model_len=32_000,
    kv_cache_memory_bytes=24 * 10**9,
    gpu_memory_utilization=0.85,
    enforce_eager=True,
    served_model_name=("café",),
    hf_overrides={"rope_theta": 1e6},
    default_chat_template_kwargs={"enable_thinking": False},
)
SAVED = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "UTF-16": CLEAN.encode("utf-16"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "underscores": CLEAN.replace("-", "_"),
    "flags as keys": CLEAN.replace("max-model-len", "--max-model-len"),
    "quoted numbers": CLEAN.replace("32000", '"32000"').replace("0.85", "'0.85'").replace("1000000.0", '"1000000.0"'),
    "quoted truths": CLEAN.replace("true", '"True"').replace("false", '"false"'),
    "units": CLEAN.replace("32000", "32k").replace("24000000000", "24GB").replace("1000000.0", "1e6"),
    "JSON as text": CLEAN.replace("\n  rope_theta: 1000000.0", """ '{"rope_theta": 1e6}'"""),
    "a merge": CLEAN.replace("max-model-len: 32000", "<<: {max-model-len: 32000, enforce-eager: no}"),
}


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content, *flags):
        (tmp_path / "c.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return settings_from(parse_arguments(["serve", "m", "--config", "c.yaml", *flags]))

    return read


@pytest.mark.parametrize("how", SAVED)
def test_a_file_means_the_same_however_it_was_saved(read, how):
    assert read(SAVED[how]) == MEANING


@pytest.mark.parametrize("content", ["", "\ufeff", "\r\n", "# nothing yet\n", "---\n"])
def test_an_empty_file_gives_the_defaults(read, content):
    assert read(content) == Settings(model="m")


def test_a_no_flag_may_be_a_key_as_in_vllm(read, caplog):
    content = "no-enable-prefix-caching: true\nno_enforce_eager: false\nno-enable-chunked-prefill: 'True'"
    assert read(content) == Settings(model="m", enable_prefix_caching=False)
    assert [notice.split()[0] for notice in caplog.messages] == ["--no-enable-chunked-prefill"]
    assert read(content, "--enable-prefix-caching") == Settings(model="m")


def test_text_that_looks_like_a_number_stays_as_it_was_written(read):
    settings = read("revision: 0123456\nserved-model-name: [3.10, no]\napi-key: 007\nport: 0700")
    assert (settings.revision, settings.served_model_name, settings.port) == ("0123456", ("3.10", "no"), 700)
    assert settings.api_key[0].get_secret_value() == "007"


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        ("port: 1\nseed: 2\nport: 3", 3, "port is already set on line 1"),
        ("max-model-len: 8\r\nmax_model_len: 8", 2, "max_model_len is already set on line 1"),
        ("enforce-eager: true\nno-enforce-eager: true", 2, "no-enforce-eager is already set on line 1"),
        ("seed: 1\nno-enforce-eager: 2", 2, "--no-enforce-eager should be true or false"),
        ("seed: 1\nhf-overrides: {a: !!bool x}", 2, "Put it in quotes"),
        ("seed: 1\nlora-modules:\n  sql:", 2, "sql has no path"),
        ("seed: 1\n---\nport: 80", 2, "a second document begins here"),
        ("hf-overrides:\n  a: 1\n  a: 2", 3, "a is already set on line 2"),
        ("seed: 1\nserved-model-name:\n\t- a", 3, "it has a tab"),
        ("seed: 1\nport:\t80", 2, "it has a tab"),
        ("seed:\xa01\nport: 80", 2, "line 1 has a no-break space"),
        ("seed: 1\n\nport: eighty", 3, "--port cannot be 'eighty': it should be a valid integer"),
        ("seed: 1\ntensor-parallel-size: true", 2, "it should be a valid integer"),
        ("seed: 1\nenforce-eager: [1]", 2, "it should be a valid boolean"),
        ("seed: 1\nhf-overrides: 3", 2, "it should be a JSON object"),
        ("seed: 1\napi-key:", 2, "--api-key cannot be empty"),
        ("seed: 1\nprot: 80", 2, "Did you mean port"),
        ("seed: 1\nload-in-low-bit: nf4", 2, "'nf4': it is not supported"),
        ("seed: 1\ncpu-offload-gb: 2", 2, "Weights stay on the cards"),
        ("seed: 1\nmax-loras: 2", 2, "Add --enable-lora"),
        ("seed: 1\nchat-template: {{ messages }}", 2, "Put the value in quotes"),
        ("seed: 1\nrevision: !!python/name:os.sep", 2, "Put it in quotes"),
    ],
)
def test_a_fault_is_given_with_its_file_line_and_cause(read, content, line, cause):
    with pytest.raises(ConfigError) as refusal:
        read(content)
    assert str(refusal.value).startswith(f"c.yaml, line {line}")
    assert cause in str(refusal.value)


@pytest.mark.parametrize(("content", "cause"), [(b"model: caf\xe9", "Save it as UTF-8"), ("a: &a [*a]", "itself")])
def test_a_file_that_cannot_be_read_is_refused_by_name(read, content, cause):
    with pytest.raises(ConfigError, match=f"c.yaml .*{cause}"):
        read(content)


def test_a_bad_flag_is_not_blamed_on_the_line_that_it_replaced(read):
    with pytest.raises(ConfigError, match=r"^--port cannot be 'x'"):
        read("port: 80", "--port", "x")
