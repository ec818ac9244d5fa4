"""`xpuray plan`: its flags, and the hardware that they describe. `hardware.planning` makes the plan."""

import argparse
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from xpuray.config import spellings
from xpuray.config.flags import add_flag, default_text, models_from
from xpuray.config.models import Model
from xpuray.config.settings import Settings
from xpuray.config.spellings import flag
from xpuray.escaping import harmless
from xpuray.hardware.cards import DeviceChoice
from xpuray.hardware.packing import drawing
from xpuray.hardware.packing.needs import device_of
from xpuray.hardware.packing.planning import Offer, ServerPlan, plan_server
from xpuray.hardware.packing.search import NoRoomError
from xpuray.hardware.packing.this_host import THIS_HOST, describe_all, pack_here
from xpuray.hardware.planning.finding import found_hardware
from xpuray.hardware.planning.hardware import PRODUCTS, Hardware, named_hardware
from xpuray.hardware.planning.host_estimate import estimate_host_cache
from xpuray.hardware.planning.launch_line import launch_line, stretching
from xpuray.hardware.planning.links import DEFAULT_LINK, read_link
from xpuray.hardware.planning.report import as_data, as_text, caveats
from xpuray.hardware.planning.survey import make_plan
from xpuray.hardware.planning.tables import wrapped
from xpuray.serve.preflight import find_tokenizer
from xpuray_worker.config import ConfigError
from xpuray_worker.host_memory import read_host_memory
from xpuray_worker.loading.checkpoint import locate, read_config
from xpuray_worker.loading.drafters import search_drafter
from xpuray_worker.loading.pooling import find_pooler
from xpuray_worker.models import read_architecture
from xpuray_worker.models.vision import read_tower
from xpuray_worker.scheduling.images.fitting import left_out

# Those of `xpuray serve` that bear on memory, on speed, or on where the model's files are.
SETTINGS = (
    *("revision", "hf_overrides", "device", "tensor_parallel_size", "pipeline_parallel_size"),
    *("data_parallel_size", "dtype", "quantization", "enforce_eager"),
    *("kv_cache_dtype", "max_model_len", "max_num_seqs", "max_num_batched_tokens", "block_size"),
    *("gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override", "enable_prefix_caching"),
    *("enable_lora", "max_loras", "max_lora_rank", "download_dir", "tokenizer", "skip_tokenizer_init"),
    *("speculative_config", "kv_offloading_size", "language_model_only", "limit_mm_per_prompt", "mm_processor_kwargs"),
    *("runner", "convert", "task", "pooler_config", "cpu_memory_limit"),
)
_PLANNED = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "quantization")
_SMALLEST_SIZE_BYTES = 1 << 20  # less is a number that has lost its unit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model_argument", nargs="?", metavar="MODEL", help="A Hugging Face model name, or a folder with its config.")
    add(
        "--cards",
        metavar="4xB60",
        help=f"A count and one of {', '.join(PRODUCTS)}, or several: 1xB70,2xB60. By default, this host's cards.",
    )
    add(
        "--link",
        metavar="LINK",
        default=DEFAULT_LINK,
        help="Between the cards: p2p (peer-to-peer access), host (through host memory), or LATENCY_US,GB_S as "
        "`xpuray selftest` measured them across all of the cards. (default: %(default)s)",
    )
    add("--device-memory", metavar="24GB", help="The memory of each card. With it, --cards may be a bare count.")
    add("--device-bandwidth", metavar="456GB", help="The bytes that each card reads in a second.")
    add("--request-len", metavar="TOKENS", default="4096", help="Of the concurrent requests. (default: %(default)s)")
    add("--json", action="store_true", help="Print the plan as JSON.")
    group = parser.add_argument_group("settings of `xpuray serve`, which the plan keeps")
    group.add_argument("--config", type=Path, metavar="FILE.yaml", help="Settings by name. Flags win over it.")
    for name in SETTINGS:
        add_flag(group, name, "chosen by the plan" if name in _PLANNED else default_text(name))


def run(arguments: argparse.Namespace) -> int:
    """The exit status is 1 if nothing fits."""
    models = models_from(arguments)
    if len(models) > 1:
        return _run_packed(arguments, models)
    settings = models[0].settings
    hardware = _hardware(arguments, settings.device)
    interconnect = read_link(arguments.link, hardware.count or 2)
    request_len = _number(arguments, "request_len", spellings.as_count, 1, "4096")
    given = {name: value for name in ("config", *SETTINGS) if (value := getattr(arguments, name, None)) is not None}
    folder, notes = locate(settings.model, settings.revision, weights=False, download_dir=settings.download_dir), []
    if find_pooler(folder, settings):
        return _run_packed(arguments, models)
    architecture = read_architecture(read_config(folder, settings.hf_overrides))
    if overrides := stretching(architecture, settings.max_model_len):
        notes.append(
            f"The model was made for {architecture.max_context:,} tokens, so the plan stretches it with YaRN in "
            "--hf-overrides. See whether its makers advise that: it can make answers worse."
        )
        given["hf_overrides"] = settings.hf_overrides | overrides
        architecture = read_architecture(read_config(folder, given["hf_overrides"]))
    config = settings.engine_config("cpu")
    search = search_drafter(config.replace(load_format="dummy"), architecture, folder, 1)
    drafter = search.found.architecture if search.found else None
    planned = settings.replace(speculative_config=search.asked)
    tower = None
    try:
        tower = read_tower(read_config(folder, settings.hf_overrides)) if config.max_images else None
    except ConfigError as error:
        notes.append(left_out(error))
    plan = make_plan(planned, architecture, hardware, request_len, drafter, interconnect, tower)
    notes += [*settings.fallbacks, *search.fallbacks, *caveats(plan), *_tokenizer_notes(settings)]
    command = launch_line(plan, settings.model, given, config.layer_partition)
    host = estimate_host_cache(plan, settings, read_host_memory())
    if arguments.json:
        print(msgspec.json.format(msgspec.json.encode(as_data(plan, host, notes, command))).decode())
    else:
        print(as_text(plan, host, settings.model, notes, command))
    return int(command is None)


def _run_packed(arguments: argparse.Namespace, models: Sequence[Model]) -> int:
    """For several models, or one that generates nothing. Each keeps its settings, and only its place is chosen."""
    try:
        plan = _pack(arguments, models)
    except NoRoomError as error:
        data, text = {"problem": str(error), "places": [], "models": []}, "\n".join(wrapped([harmless(str(error))]))
    else:
        data, text = drawing.as_data(plan), drawing.draw(plan)
    print(msgspec.json.format(msgspec.json.encode(data)).decode() if arguments.json else text)
    return int(data["problem"] is not None)


def _pack(arguments: argparse.Namespace, models: Sequence[Model]) -> ServerPlan:
    if arguments.cards is None and arguments.device_memory is None:
        return pack_here(models, os.environ)
    choice = device_of(models)
    hardware = _hardware(arguments, choice)
    kind = hardware.product.kind or ("xpu" if choice == "auto" else choice)
    cards = {f"{kind}:{index}": card for index, card in enumerate(hardware.cards)}
    return plan_server(describe_all(models), [Offer(THIS_HOST, cards, read_host_memory().total_bytes)], kind)


def _tokenizer_notes(settings: Settings) -> list[str]:
    """A Hugging Face model without a tokenizer is refused. For a plan, a folder needs only a config."""
    try:
        find_tokenizer(settings)
    except ConfigError as error:
        if settings.tokenizer or not Path(settings.model).expanduser().is_dir():
            raise
        return [f"The command will be refused as it stands. {error}"]
    return []


def _hardware(arguments: argparse.Namespace, device: DeviceChoice) -> Hardware:
    memory_bytes = _size(arguments, "device_memory", "24GB")
    bandwidth_bytes_s = _size(arguments, "device_bandwidth", "456GB")
    if arguments.cards is None and memory_bytes is None:
        hardware = found_hardware(device, os.environ)
    else:
        hardware = named_hardware(arguments.cards, memory_bytes)
        if device == "cpu" or device not in ("auto", hardware.product.kind or device):
            raise ConfigError(f"--device {device} would not run on the cards that were named. Leave it out.")
    cards = (replace(card, bandwidth_bytes_s=bandwidth_bytes_s or card.bandwidth_bytes_s) for card in hardware.cards)
    return replace(hardware, cards=tuple(cards))


def _size(arguments: argparse.Namespace, name: str, like: str) -> int | None:
    if getattr(arguments, name) is None:
        return None
    return _number(arguments, name, spellings.as_bytes, _SMALLEST_SIZE_BYTES, like)


def _number(arguments: argparse.Namespace, name: str, read: Callable[[object], object], least: int, like: str) -> int:
    text = getattr(arguments, name)
    try:
        number = read(text)
    except ValueError as error:
        raise ConfigError(f"{flag(name)} cannot be {text!r}: {error}.") from None
    if not isinstance(number, int) or number < least:
        raise ConfigError(f"{flag(name)} cannot be {text!r}. Write it as in {flag(name)} {like}.")
    return number
