import pickle
import shlex

import pytest

from tests.support.server import CHECKOUT
from xpuray import LLM
from xpuray.cli import parse_arguments
from xpuray.config.flags import settings_from
from xpuray.config.settings import Settings, parse_settings
from xpuray.config.speculation import KEY_FLAGS
from xpuray.config.spellings import flag
from xpuray.config.vllm_options import NOTICES, OPTIONS, REFUSALS
from xpuray_worker.config import ConfigError

HARMLESS = [
    """--speculative-config '{"draft_tensor_parallel_size": 1}'""",
    "--spec-decoding-acceptance-method typical_acceptance_sampler",
    """--compilation-config '{"cudagraph_mode": "FULL_DECODE_ONLY"}'""",
    "-cc.mode=3",
    "-O3",
    "--enable-auto-tool-choice",
    "--enable-expert-parallel",
    "--distributed-executor-backend ray",
    "--distributed_executor_backend=mp",
    "--attention-backend FLASH_ATTN",
    "--enable-chunked-prefill",
    "--no-enable-chunked-prefill",
    "--mamba-ssm-cache-dtype float32",
    "--disable-sliding-window",
    "--enable-prompt-tokens-details",
    "--disable-log-requests --disable_log_requests",
    "--enable-request-id-headers",
    "--disable-frontend-multiprocessing",
    "--swap-space 0",
    "--cudagraph-capture-sizes 1 2 4",
    "--structured-outputs-config.backend xgrammar",
    "--no-return-tokens-as-token-ids",
]


def settings(line):
    return settings_from(parse_arguments(["serve", "m", *shlex.split(line)]))


@pytest.mark.parametrize("flags", HARMLESS)
def test_a_flag_that_makes_no_difference_is_accepted_with_one_notice(caplog, flags):
    assert settings(flags) == Settings(model="m")
    [notice] = caplog.messages
    assert " has no effect. " in notice


@pytest.mark.parametrize(
    ("flags", "way_out"),
    [
        ("--cpu-offload-gb 2", "--pipeline-parallel-size"),
        ("--override-pooler-config {}", "--pooler-config"),
        ("--distributed-executor-backend external_launcher", "without torchrun"),
        ("--rope-scaling {}", """--hf-overrides '{"rope_scaling": ...}'"""),
        ("--logprobs-mode processed_logprobs", "Leave it out"),
        ("--return-tokens-as-token-ids", "in each request"),
        ("--ssl-cert-reqs 2", "--api-key"),
        ("--structured-outputs-config.reasoning_parser qwen3", "--reasoning-parser"),
    ],
)
def test_a_flag_whose_loss_would_change_results_is_refused_with_the_way_out(flags, way_out):
    with pytest.raises(ConfigError) as refusal:
        settings(flags)
    assert way_out in str(refusal.value)


def test_files_and_keywords_are_judged_as_flags_are(tmp_path, caplog):
    (tmp_path / "c.yaml").write_text("swap-space: 4\ndisable_log_requests: yes\n")
    assert settings(f"--config {tmp_path}/c.yaml --swap-space 8") == Settings(model="m")
    assert parse_settings({"model": "m", "swap_space": 4, "disable_log_requests": True}) == Settings(model="m")
    assert [notice.split()[0] for notice in caplog.messages] == ["--swap-space", "--disable-log-requests"] * 2
    with pytest.raises(ConfigError, match="Weights stay on the cards"):
        LLM("m", cpu_offload_gb=2)
    with pytest.raises(ConfigError, match="api_key is a setting of the server"):
        LLM("m", api_key="k")


@pytest.mark.parametrize(
    ("flags", "max_images"),
    [
        ("", 999),
        ("--language-model-only --limit-mm-per-prompt.image 3", 0),
        ("--limit-mm-per-prompt.image 0", 0),
        ("--limit-mm-per-prompt image=0,video=0", 0),
        ("--limit-mm-per-prompt image=2 video=0", 2),
        ("--limit_mm_per_prompt=image=4 --limit-mm-per-prompt.video 0", 4),
        ("""--limit-mm-per-prompt '{"image": {"count": 5, "width": 512}}'""", 5),
    ],
)
def test_the_limit_on_images_is_honoured_in_each_of_its_spellings(caplog, flags, max_images):
    assert settings(flags).engine_config("cpu").max_images == max_images and not caplog.messages


def test_sizes_of_images_are_honoured_and_other_processor_kwargs_get_a_notice(caplog):
    config = settings("""--mm-processor-kwargs '{"max_pixels": 1003520, "fps": 2}'""").engine_config("cpu")
    assert (config.max_pixels, config.max_soft_tokens) == (1003520, None) and "not fps" in caplog.text
    assert settings("--mm-processor-kwargs.max_soft_tokens 560").max_soft_tokens == 560
    with pytest.raises(ConfigError, match="must be one of 70, 140"):
        settings("--mm-processor-kwargs.max_soft_tokens 100")


def test_a_model_may_follow_the_pairs_of_a_multimodal_limit():
    arguments = parse_arguments(["serve", "--limit-mm-per-prompt", "image=1,video=0", "audio=2", "m"])
    assert (arguments.model_argument, arguments.limit_mm_per_prompt) == ("m", {"image": 1, "video": 0, "audio": 2})


def test_an_e5m2_cache_runs_as_fp8_with_a_notice(caplog):
    assert settings("--kv-cache-dtype fp8_e4m3").kv_cache_dtype == "fp8" and not caplog.messages
    assert settings("--kv-cache-dtype fp8_e5m2").kv_cache_dtype == "fp8"
    [notice] = caplog.messages
    assert "runs as fp8 (E4M3)" in notice


def test_the_log_and_download_flags_are_honoured_without_a_notice(caplog, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = settings("--enable-log-requests --disable-log-stats --download-dir models")
    assert (given.enable_log_requests, given.disable_log_stats) == (True, True)
    assert given.download_dir == str(tmp_path / "models")
    assert not caplog.messages


def test_each_variable_is_named_once_and_its_value_never(caplog):
    environ = dict.fromkeys(["VLLM_USE_V1", "VLLM_NEW", "VLLM_PORT", "VLLM_API_KEY", "PATH"], "hush")
    parse_settings({"model": "m"}, environ=environ)
    assert caplog.messages == ["VLLM_USE_V1 has no effect. There is one engine.", "VLLM_NEW, VLLM_PORT have no effect."]


def test_a_variable_is_refused_only_where_its_loss_would_change_results(tmp_path):
    for name in ("VLLM_BATCH_INVARIANT", "VLLM_USE_MODELSCOPE"):
        with pytest.raises(ConfigError, match=f"{name} is not supported"):
            parse_settings({"model": "owner/name"}, environ={name: "True"})
        assert parse_settings({"model": "owner/name"}, environ={name: "0"}).model == "owner/name"
    assert parse_settings({"model": str(tmp_path)}, environ={"VLLM_USE_MODELSCOPE": "1"}).model == str(tmp_path)


def test_the_page_lists_every_option_and_variable():
    page = (CHECKOUT / "docs/vllm.md").read_text()
    assert [name for name in [*map(flag, [*OPTIONS, *KEY_FLAGS]), *NOTICES, *REFUSALS] if f"`{name}`" not in page] == []
    assert not OPTIONS.keys() & Settings.model_fields.keys()


def partitioned(text, num_stages):
    return parse_settings({"model": "m", "pipeline_parallel_size": num_stages}, None, {"VLLM_PP_LAYER_PARTITION": text})


def test_the_layer_partition_travels_with_the_settings_to_the_engine(caplog):
    at_the_replica = pickle.loads(pickle.dumps(partitioned(" 36, 28", 2).model_copy(update={"seed": 1})))
    assert at_the_replica.engine_config("xpu").layer_partition == (36, 28)
    assert partitioned("", 2).engine_config("xpu").layer_partition is None
    assert settings("-pp 3 -tp 2").world_size == 6
    assert caplog.messages == []


def test_a_layer_partition_without_a_pipeline_gets_a_notice(caplog):
    assert partitioned("36,28", 1).engine_config("xpu").layer_partition is None
    assert caplog.messages == ["VLLM_PP_LAYER_PARTITION has no effect. It needs --pipeline-parallel-size."]


@pytest.mark.parametrize("text", ["36 28", "36,", "0,64", "-1,65", "1.5,2", "²,2", "64", "20,20,24"])
def test_a_layer_partition_that_is_not_a_count_for_each_stage_is_refused(text):
    with pytest.raises(ConfigError, match=r"VLLM_PP_LAYER_PARTITION=.*Give.*unset it"):
        partitioned(text, 2)
