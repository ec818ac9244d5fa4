import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from itertools import dropwhile
from pathlib import Path

import pytest

from benchmarks.plan import compare
from benchmarks.shapes import SHAPES, write_shape
from tests.support.ranks import one_thread
from tests.support.server import BIN, Sandbox, free_port
from xpuray.cli import main, parse_arguments
from xpuray.config.flags import settings_from
from xpuray.serve.preflight import check_model
from xpuray_worker.host_memory import HostMemory

AWQ = Path(__file__).parents[3] / "workers/loading/quantization/fixtures/awq"


@pytest.fixture
def shape(tmp_path):
    def write(name):
        (folder := tmp_path / f"my {name}").mkdir(exist_ok=True)
        return write_shape(name, folder)

    return write


@pytest.fixture
def plan(capsys):
    def run(model, flags):
        status = main(["plan", str(model), *shlex.split(flags), "--json"])
        data = json.loads(capsys.readouterr().out)
        assert status == (data["command"] is None)
        return data

    return run


def served(data):
    """The settings of the printed command, which must pass all that `xpuray serve` checks of a model."""
    program, *words = dropwhile(lambda word: "=" in word, shlex.split(data["command"]))
    assert (program, words[0]) == ("xpuray", "serve")
    settings = settings_from(parse_arguments(words))
    check_model(settings, fetch_weights=False, needs_tokenizer=False)
    return settings


def test_a_plan_names_modelopt_and_says_that_a_folder_has_no_tokenizer(shape, capsys):
    folder = shape("qwen2.5-32b")
    Path(folder, "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    assert main(["plan", folder, "--cards", "2xB60"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "modelopt fp8" in printed
    assert "has no tokenizer" in printed


def test_the_32b_shape_in_16_bits_with_40000_tokens_fits_four_b60s_and_not_two(shape, capsys):
    def printed(cards):
        assert main(["plan", shape("qwen2.5-32b"), "--cards", cards, "--max-model-len", "40000"]) == 0
        return capsys.readouterr().out

    four, two = printed("4xB60"), printed("2xB60")
    assert "bfloat16 with 40,000 tokens of context fits on 4 cards." in four
    assert "bfloat16 with 40,000 tokens of context does not fit on 2 cards." in two
    assert "15/15/10" in four and "(estimate)" in four and "YaRN" in four and "rounds the weights" in two
    on_four, on_two = (served({"command": text.splitlines()[-1]}) for text in (four, two))
    assert (on_four.tensor_parallel_size, on_four.quantization, on_four.max_model_len) == (4, None, 40000)
    assert (on_two.tensor_parallel_size, on_two.quantization) == (2, "sym_int4")


def test_a_plan_in_which_nothing_fits_fails_with_the_reason_and_no_command(shape, capsys):
    assert main(["plan", shape("qwen2.5-32b"), "--cards", "2xB60", "--quantization", "None"]) == 1
    text = " ".join(capsys.readouterr().out.split())
    assert re.search(r"Nothing fits. In bfloat16 at TP 2: .* 31\.\d GiB of a card, which has 22.7", text)
    assert "xpuray serve" not in text


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("hardware", ["--cards 4xB60", "--cards 2xmax1550", "--device-memory 24GB"])
def test_the_command_is_one_that_serve_accepts_and_is_the_chosen_row(shape, plan, name, hardware):
    data = plan(shape(name), hardware)
    settings, chosen = served(data), data["chosen"]
    assert (settings.model, settings.quantization) == (shape(name), chosen["quantization"])
    assert settings.tensor_parallel_size == chosen["tensor_parallel_size"]
    assert settings.pipeline_parallel_size == chosen["pipeline_parallel_size"]
    assert settings.world_size * settings.data_parallel_size <= (data["count"] or 8)


@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        ("toy", "--cards 4 --device-memory 24GB", (1, 4, None, None)),
        ("llama-3.1-8b", "--cards 4 --device-memory 22.68GiB", (2, 2, None, None)),
        ("llama-3.1-8b", "--cards 3 --device-memory 22.68GiB", (3, 1, None, None)),
        ("llama-3.1-8b", "--cards 4 --device-memory 22.68GiB -dp 1", (4, 1, None, None)),
        ("llama-3.1-8b", "--cards 4 --device-memory 22.68GiB -tp 1", (1, 4, None, -1)),
        ("llama-3.1-8b", "--cards 4 --device-memory 22.68GiB -q fp8", (1, 4, "fp8", None)),
        ("llama-3.1-8b", "--cards B580", (1, 1, "sym_int4", -1)),
        ("llama-3.1-8b", "--device-memory 24GiB", (2, 1, None, None)),
    ],
)
def test_without_speeds_the_choice_is_the_most_exact_width_in_the_smallest_roomy_group(
    shape, plan, name, flags, expected
):
    got = served(plan(shape(name), flags))
    assert (got.tensor_parallel_size, got.data_parallel_size, got.quantization, got.max_model_len) == expected


@pytest.mark.parametrize(("cards", "idle"), [(64, []), (100, ["36"])])
def test_replicas_stop_at_the_most_that_serve_takes_and_idle_cards_are_pointed_out(shape, plan, cards, idle):
    data = plan(shape("toy"), f"--cards {cards}xB60 -tp 1")
    assert served(data).data_parallel_size == data["replicas"] == 64
    assert re.findall(r"leaves (\d+) of the cards idle", " ".join(data["notes"])) == idle


def test_every_tp_size_that_the_heads_allow_is_listed_at_every_width(shape, plan):
    rows = [(row["width"], row["tensor_parallel_size"]) for row in plan(shape("toy"), "--cards 6xA770")["estimates"]]
    assert rows == [(width, size) for width in ("float16", "fp8", "sym_int4") for size in (1, 2, 3, 4)]


def test_a_quantized_checkpoint_has_its_own_width_alone_and_needs_only_its_config(tmp_path, plan):
    shutil.copy(AWQ / "config.json", tmp_path)
    data = plan(tmp_path, "--cards 2xB60")
    assert {row["width"] for row in data["estimates"]} == {"awq int4"} and served(data).quantization is None


def test_a_method_that_is_named_after_its_width_is_named_once(shape, plan):
    overrides = json.dumps({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}})
    data = plan(shape("qwen2.5-32b"), f"--cards 4xB60 --hf-overrides '{overrides}'")
    assert {row["width"] for row in data["estimates"]} == {"fp8"}


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_plan_ends_quietly_when_its_reader_has_left(shape, unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    command = [BIN / "xpuray", "plan", shape("toy"), "--cards", "B60"]
    environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    with open(writer, "wb") as pipe:
        ended = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, env=environment, check=False)
    assert (ended.returncode, ended.stderr) == (141, b"")


def test_a_checkpoint_of_mixed_widths_is_pointed_out(plan):
    assert "mixes widths" in plan(AWQ.with_name("auto-round-mixed"), "--cards B60")["notes"][0]


def test_flags_and_a_settings_file_are_planned_for_and_kept_in_the_command(shape, plan, tmp_path):
    (file := tmp_path / "a b.yaml").write_text(f"model: {shape('llama-3.1-8b')}\napi_key: hush\nblock_size: 16\n")
    flags = "--cards B70 --no-enable-prefix-caching --hf-overrides.num_hidden_layers 16 --max-model-len 8K"
    data = plan("--config", f"'{file}' {flags}")
    settings = served(data)
    assert data["chosen"]["capacity"]["block_size"] == settings.block_size == 16
    assert data["chosen"]["weight_bytes"] < 9 << 30 and settings.hf_overrides == {"num_hidden_layers": 16}
    assert (settings.max_model_len, settings.enable_prefix_caching) == (8192, False)
    assert "hush" not in json.dumps(data)


def test_a_context_that_only_just_fits_is_pointed_out(shape, plan):
    flags = "--cards B60 -q None"
    longest = plan(shape("llama-3.1-8b"), flags)["chosen"]["longest_context"]
    notes = plan(shape("llama-3.1-8b"), f"{flags} --max-model-len {longest + 640}")["notes"]
    assert "Speculative decoding is off" in notes[0] and "only just fits" in notes[1]
    assert not plan(shape("llama-3.1-8b"), f"{flags} --max-model-len {longest // 2} --skip-tokenizer-init")["notes"]


def test_a_context_that_only_just_misses_is_pointed_out(shape, plan, capsys):
    flags = "--cards B60 -q None --kv-cache-dtype auto --speculative-config.method none"
    longest = plan(shape("llama-3.1-8b"), flags)["chosen"]["longest_context"]
    for length, is_close in ((longest + 640, True), (32768, False)):
        assert main(["plan", shape("llama-3.1-8b"), *flags.split(), "--max-model-len", str(length)]) == 1
        assert (f"It is close: {length:,} tokens need" in capsys.readouterr().out) == is_close


def test_the_fp8_cache_is_tried_before_nothing_is_said_to_fit(shape, plan):
    flags = "--cards B60 -q None --max-model-len 32768"
    data = plan(shape("llama-3.1-8b"), flags)
    assert served(data).kv_cache_dtype == "fp8" and "Nothing fits without --kv-cache-dtype fp8" in data["notes"][0]
    assert plan(shape("llama-3.1-8b"), f"{flags} --kv-cache-dtype auto")["command"] is None
    assert served(plan(shape("llama-3.1-8b"), "--cards B60 --max-model-len 32768")).kv_cache_dtype == "auto"


def test_a_plan_says_what_a_state_costs_in_tokens(shape, capsys):
    main(["plan", shape("qwen3.5-27b"), "--cards", "H200", "--speculative-config.method", "none"])
    state_bytes, token_bytes = 48 * (48 * 128 * 128 * 4 + 10240 * 3 * 2), 16 * 2 * 4 * 256 * 2
    said = re.search(r"as much as ([\d,]+) tokens", " ".join(capsys.readouterr().out.split()))
    assert 0 <= int(said[1].replace(",", "")) - state_bytes / token_bytes < 64


def test_a_window_lets_a_context_be_longer_than_the_cache(shape, plan, capsys):
    overrides = json.dumps({"architectures": ["MistralForCausalLM"], "sliding_window": 4096})
    flags = f"--cards B60 --request-len 32768 --hf-overrides '{overrides}'"
    chosen = plan(shape("llama-3.1-8b"), flags)["chosen"]
    assert chosen["width"] == "bfloat16" and chosen["cache_tokens"] < chosen["longest_context"] == 32768
    assert chosen["concurrent_requests"] == chosen["cache_tokens"] // (4096 + 2048 + 64)
    main(["plan", shape("llama-3.1-8b"), *shlex.split(flags)])
    assert "only its window of 4,096 tokens" in capsys.readouterr().out


def test_the_host_cache_is_given_in_bytes_and_tokens_for_each_replica(shape, plan, capsys, monkeypatch):
    monkeypatch.setattr("xpuray.cli.plan.read_host_memory", lambda: HostMemory(128 << 30, 120 << 30))
    folder, flags = shape("llama-3.1-8b"), "--cards 4xB60 -tp 2"
    data = plan(folder, f"{flags} --kv-offloading-size 16")
    assert data["host_cache"]["tokens"] == pytest.approx((16 << 30) / (32 * 2 * 8 * 128 * 2), rel=0.01)
    assert data["host_cache"]["num_bytes"] == 16 << 30 and served(data).kv_offloading_size == 16
    assert 2 * plan(folder, flags)["host_cache"]["num_bytes"] == pytest.approx(26.4 * 2**30, rel=0.01)
    assert plan(folder, f"{flags} --kv-offloading-size 0")["host_cache"] is None
    main(["plan", folder, *flags.split(), "--kv-offloading-size", "500"])
    assert "not the 500 GiB" in (text := " ".join(capsys.readouterr().out.split())) and "displace" not in text
    main(["plan", folder, *flags.split(), "--kv-offloading-size", "4"])
    assert "not when conversations displace each other" in " ".join(capsys.readouterr().out.split())


def test_a_row_that_would_refuse_the_requests_runs_none_of_them_and_is_not_chosen(shape, plan):
    data = plan(shape("qwen2.5-32b"), "--cards 2xB60 --request-len 30000")
    [short] = [row for row in data["estimates"] if row["capacity"] and row["capacity"]["max_model_len"] < 30000]
    assert short["concurrent_requests"] == 0 and data["chosen"]["capacity"]["max_model_len"] >= 30000


def test_the_context_that_auto_will_give_and_idle_cards_are_said(shape, plan):
    data = plan(shape("llama-3.1-8b"), "--cards B60")
    assert f"about {data['chosen']['capacity']['max_model_len']:,} tokens" in data["notes"][0]
    assert "leaves 1 of the cards idle" in plan(shape("llama-3.1-8b"), "--cards 4xB60 -tp 3")["notes"][0]


def test_a_ceiling_is_given_only_where_the_bandwidth_is_known(shape, plan):
    def ceiling(flags):
        return plan(shape("llama-2-7b"), flags)["chosen"]["tokens_s_ceiling"]

    assert ceiling("--cards 1 --device-memory 24GB") is None
    assert ceiling("--cards 1 --device-memory 24GB --device-bandwidth 456GB") == ceiling("--cards 'Arc Pro B60'")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--cards 4xB61", "Name one of A770"),
        ("--cards ''", "Name one of A770"),
        ("--cards 4", "add --device-memory"),
        ("--cards 0xB60", "Give 1 to"),
        ("--cards 99999xB60", "Give 1 to"),
        ("--device-memory 24", "as in --device-memory 24GB"),
        ("--device-memory lots", "as in --device-memory 24GB"),
        ("--cards B60 --request-len 0", "as in --request-len 4096"),
        ("--cards 2xB60 -tp 2 -dp 2", "4 cards are needed"),
        ("--cards 3xB60 -tp 2 -pp 2", "4 cards are needed"),
        ("--cards 4xB60 -pp 3", "2 layers, too few"),
        ("--cards 1xB70,", "Name one of A770"),
        ("--cards 1xB70,2", "add --device-memory"),
        ("--cards 1xB70,1xH100", "of one maker"),
        ("--cards 1000xB70,1000xB60", "Give 1 to"),
        *(
            (f"--cards 2xB60 --link {text}", "--link 42,10")
            for text in ("fast", "42", "42,0", "nan,1", "1,inf", "1,2,3")
        ),
        ("--cards 8xB60 -tp 5", "4 query heads"),
        ("--cards B60 --device cuda", "Leave it out"),
        ("--device-memory 8GB --device cpu", "Leave it out"),
        ("--device cpu -dp 2", "for one replica"),
        ("--cards A770 --dtype bfloat16", "Pass --dtype float16"),
        ("--cards B60 -q awq", "this one's weights are not"),
        ("--cards B60 --max-model-len 1", "no room for output"),
        ("--cards B60 --port 1", "`xpuray plan` has no flag --port"),
    ],
)
def test_a_mistake_is_refused_with_the_way_out(shape, capsys, flags, words):
    assert main(["plan", shape("toy"), *shlex.split(flags)]) == 1
    printed = capsys.readouterr()
    assert words in printed.err and not printed.out


def sizes(data):
    settings = served(data)
    return settings.tensor_parallel_size, settings.pipeline_parallel_size, settings.data_parallel_size


@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        ("qwen3.5-27b", "--cards 2xB70 -q sym_int4", (2, 1, 1)),
        ("qwen3.5-27b", "--cards 2xB70 -q sym_int4 --link host", (1, 2, 1)),
        ("qwen3.5-27b", "--cards 2xB70 -q sym_int4 --link 90,1.1", (1, 2, 1)),
        ("qwen3.5-27b", "--cards 2xB70 -q sym_int4 --link host -pp 1", (2, 1, 1)),  # one card has too little context
        ("qwen3.5-27b", "--cards 2xB70 -q sym_int4 -dp 2", (1, 1, 2)),
        ("llama-3.1-8b", "--cards 4xB60 -q fp8 -tp 2 -pp 2", (2, 2, 1)),
        ("toy", "--cards 4xB60", (1, 1, 4)),
    ],
)
def test_the_best_layout_follows_the_link_and_keeps_the_sizes_that_were_given(shape, plan, name, flags, expected):
    data = plan(shape(name), flags)
    assert sizes(data) == expected
    assert data["layouts"][0]["estimate"] == data["chosen"] and data["chosen"] in data["estimates"]


def test_layouts_are_ranked_by_room_and_then_by_time_in_100_columns(shape, plan, capsys):
    flags = "--cards 1xB70,2xB60,1xB50 -q sym_int4 --link 60,12"
    layouts = plan(shape("qwen3.5-27b"), flags)["layouts"]
    roomy = [each["estimate"] for each in layouts if not each["shortfall"]]
    assert [each["estimate"] for each in layouts[: len(roomy)]] == roomy and len(roomy) < len(layouts)
    times = [each["speeds"]["request_s"] for each in roomy]
    assert times == sorted(times) and all(each["longest_context"] >= 131072 for each in roomy)
    shapes = {(each["tensor_parallel_size"], each["pipeline_parallel_size"]) for each in roomy}
    assert {(4, 1), (2, 2), (1, 4), (3, 1), (1, 3)} <= shapes
    main(["plan", shape("qwen3.5-27b"), *flags.split(), "--skip-tokenizer-init"])
    _, *lines, _ = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 100 and "estimated speeds" in "".join(lines) and "across 4 cards" in "".join(lines)


def test_a_card_that_would_slow_the_others_is_masked_out(shape, plan):
    data = plan(shape("llama-3.1-8b"), "--cards B70,B50,B70 -q None")
    assert data["command"].startswith("ZE_AFFINITY_MASK=0,2 xpuray serve") and sizes(data) == (2, 1, 1)
    assert data["chosen"]["cards"] == ["Arc Pro B70"] * 2 and "leaves 1 of the cards idle" in data["notes"][0]


def test_a_given_partition_is_planned_for_and_kept_in_the_command(shape, plan, monkeypatch, capsys):
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "20,12")
    data = plan(shape("llama-3.1-8b"), "--cards 2xB60 -pp 2 -q None")
    assert data["chosen"]["stage_layers"] == [20, 12] and data["command"].startswith("VLLM_PP_LAYER_PARTITION=20,12 ")
    assert main(["plan", shape("qwen2.5-32b"), "--cards", "2xB60", "-pp", "2"]) == 1
    assert "adds up to 32 layers" in capsys.readouterr().err


@pytest.mark.parametrize("cards", ["1xB70,1xB50", "1xB50,1xB70"])
def test_the_larger_card_of_a_pipeline_gets_more_layers_wherever_it_stands(shape, plan, cards):
    chosen = plan(shape("qwen2.5-32b"), f"--cards {cards} -pp 2 -q sym_int4")["chosen"]
    layers = dict(zip(reversed(chosen["cards"]), chosen["stage_layers"], strict=True))
    assert layers["Arc Pro B70"] > 1.5 * layers["Arc Pro B50"]


def test_a_plan_gives_up_a_little_of_the_models_context_to_keep_the_drafter(shape, plan):
    flags = "--cards 2xB60 -tp 2 -q sym_int4"
    assert plan(shape("qwen3.5-27b"), f"{flags} --max-model-len 262144")["chosen"]["drafts"]["drafter"] is None
    data = plan(shape("qwen3.5-27b"), flags)
    assert data["chosen"]["drafts"]["drafter"] == "mtp" and served(data).max_model_len == -1


def test_a_plan_needs_neither_torch_nor_ray(shape):
    program = "import sys; from xpuray.cli import main; sys.exit(main() or bool({'torch', 'ray'} & set(sys.modules)))"
    command = [sys.executable, "-c", program, "plan", shape("toy"), "--cards", "B60"]
    assert subprocess.run(command, capture_output=True, timeout=120).returncode == 0


def test_the_benchmark_finds_the_planned_cache_in_a_real_start_on_the_cpu(tmp_path):
    with one_thread():
        result = compare("toy", tmp_path, {"device": "cpu", "kernels": "reference", "max_model_len": 128})
    assert result["planned_pages"] == result["started_pages"] == 32 * 128 // 32


@pytest.mark.slow
def test_the_printed_command_starts_a_server_with_the_planned_capacity(shape, plan):
    data, port = plan(shape("toy"), "--device cpu -tp 2 --max-model-len 256"), free_port()
    more = "--port", port, "--load-format", "dummy", "--skip-tokenizer-init", "--kernels", "reference"
    with Sandbox() as sandbox:
        server = sandbox.launch(BIN / "xpuray", *shlex.split(data["command"])[1:], *more, port=port).wait_healthy()
        started, planned = server.replica()["capacity"], data["chosen"]["capacity"]
        assert all(started[name] == planned[name] for name in ("num_pages", "max_model_len", "max_num_seqs"))
        assert server.complete([1, 2, 3])["usage"]["completion_tokens"] == 4


def test_a_plan_shows_the_drafter_its_memory_and_a_speed_that_names_its_assumption(shape, plan, capsys):
    folder = shape("qwen3.5-27b")
    flags = """--cards 2xB70 -q sym_int4 -tp 2 --max-model-len 32768 --hf-overrides '{"mtp_num_hidden_layers": 1}'"""
    data, plain = plan(folder, flags), plan(folder, f"{flags} --speculative-config.method none")
    drafts = data["chosen"]["drafts"]
    assert (drafts["drafter"], drafts["num_drafts"], round(drafts["acceptance_length"], 1)) == ("mtp", 4, 3.2)
    assert 2 < drafts["speed_up"] < 3.2
    assert drafts["tokens_s_ceiling"] == pytest.approx(drafts["speed_up"] * plain["chosen"]["tokens_s_ceiling"])
    assert 0 < plain["chosen"]["cache_bytes"] - data["chosen"]["cache_bytes"] < drafts["memory_bytes"]
    assert plain["chosen"]["drafts"] is None and served(plain).speculative_config.method == "none"
    main(["plan", folder, *shlex.split(flags)])
    assert "4 drafts a step give an acceptance length of 3.2" in " ".join(capsys.readouterr().out.split())


def test_a_plan_counts_a_draft_model_and_says_when_one_cannot_be_used(shape, plan):
    flags = "--cards 2xB70 -tp 2 --max-model-len 4096 --speculative-config.model"
    drafted = plan(shape("llama-3.1-8b"), f"{flags} '{shape('llama-3.1-8b')}'")["chosen"]
    assert drafted["drafts"]["memory_bytes"] > drafted["weight_bytes"] and drafted["drafts"]["speed_up"] < 1
    refused = plan(shape("llama-3.1-8b"), f"{flags} '{shape('llama-2-7b')}'")
    assert refused["chosen"]["drafts"]["drafter"] is None and "the same tokenizer" in refused["notes"][0]


def test_a_vision_tower_is_counted_unless_it_is_switched_off_or_would_shorten_the_context(plan, tmp_path):
    text = SHAPES["qwen3.5-27b"]
    config = {"architectures": ["Qwen3_5ForConditionalGeneration"], "model_type": "qwen3_5", "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(config | {"vision_config": {"out_hidden_size": 5120}}))
    flags = "--cards 1xB70 --quantization sym_int4 --max-num-seqs 4 --max-model-len"
    seeing, off, longest = (
        plan(tmp_path, f"{flags} {rest}") for rest in ("32768", "32768 --language-model-only", "auto")
    )
    taken = off["chosen"]["cache_bytes"] - seeing["chosen"]["cache_bytes"]
    assert 0.9e9 < seeing["chosen"]["tower_bytes"] == pytest.approx(taken, abs=seeing["chosen"]["slab_bytes"])
    assert "--language-model-only" in off["command"] and "vision tower" not in str(off["notes"])
    assert not longest["chosen"]["tower_bytes"] and "vision tower is left out" in str(longest["notes"])
