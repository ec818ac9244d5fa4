"""What can be refused before Ray or any rank has started."""

import contextlib
import errno
import logging
import os
import socket
from pathlib import Path

from xpuray.config.settings import Settings
from xpuray.hardware.cards import count_cards_needed, find_cards, require_cards, resolve_device
from xpuray.hardware.doctor import examine, problems, refusal
from xpuray.hardware.sysfs import read_gpus
from xpuray_worker.config import ConfigError, DeviceKind
from xpuray_worker.models import Architecture, read_architecture
from xpuray_worker.models.encoder import read_encoder
from xpuray_worker.models.quantization import read_scheme

logger = logging.getLogger(__name__)


def check_port(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ConfigError(f"Port {port} on {host} is in use. Stop what holds it, or give another --port.") from None
        raise ConfigError(f"Cannot listen on {host}:{port}: {error.strerror}. Check --host and --port.") from None


def check_cards(settings: Settings) -> DeviceKind:
    """For groups that will run on this host."""
    device = resolve_device(settings.device)
    if device == "xpu":
        findings = examine()
        if faults := refusal(findings):
            raise ConfigError("\n".join(["Intel cards cannot be used on this host.", *faults, "Or use --device cpu."]))
        for problem in problems(findings):  # now, and not only after a long download
            logger.warning("%s", problem)
    if settings.device == "auto" and device != "xpu" and any(not gpu.is_integrated for gpu in read_gpus(os.environ)):
        logger.warning("No Intel card on this host can be used, so the device is %s. See `xpuray doctor`.", device)
    needed = count_cards_needed(settings.world_size, settings.ranks_per_device)
    found, size = len(find_cards(device)), settings.data_parallel_size
    require_cards(device, needed, found, os.environ, size_flags=settings.size_flags)
    if device != "cpu" and needed * size > found:
        or_fewer_ranks = f", or lower {settings.size_flags}" if needed > 1 else ""
        raise ConfigError(
            f"{size} replicas need {needed * size} cards, {needed} each, and this host offers {found}. "
            f"Lower --data-parallel-size to {found // needed}{or_fewer_ranks}."
        )
    return device


def find_tokenizer(settings: Settings) -> None:
    from xpuray_worker.loading.checkpoint import locate_tokenizer
    from xpuray_worker.loading.tokenizer_files import check_tokenizer

    if not settings.skip_tokenizer_init:
        folder = locate_tokenizer(settings.model, settings.revision, settings.tokenizer, settings.download_dir)
        check_tokenizer(folder, trust_remote_code=settings.trust_remote_code)


def check_model(settings: Settings, *, fetch_weights: bool, needs_tokenizer: bool = True) -> None:
    # Imported late, because the hub's library reads HF_* on import and `--help` has no use for it.
    from xpuray.requests.model_defaults import read_defaults
    from xpuray_worker.loading.checkpoint import locate, read_config
    from xpuray_worker.loading.drafters import search_drafter
    from xpuray_worker.loading.pooling import find_pooler
    from xpuray_worker.scheduling.encoder.limits import check_encoder_config, encoder_capacity
    from xpuray_worker.scheduling.sizing import choose_limits
    from xpuray_worker.scheduling.splitting import choose_split

    folder = locate(settings.model, settings.revision, weights=False, download_dir=settings.download_dir)
    stated, pooler = read_config(folder, settings.hf_overrides), find_pooler(folder, settings)
    config = settings.engine_config("cpu")  # the device changes defaults and shares, not what is refused
    architecture = None
    if pooler and pooler.is_encoder:
        check_encoder_config(settings, settings.world_size)
        encoder_capacity(config, read_encoder(stated), pooler)
    else:
        architecture = read_architecture(stated, pooler)
        if not pooler:
            _warn_of_idle_overrides(settings, folder, architecture)
        read_defaults(folder, None, settings)
        read_scheme(architecture.quantization_config, settings.quantization)
        choose_split(config, architecture, [0] * settings.world_size)
        choose_limits(config, architecture)
    if needs_tokenizer:
        find_tokenizer(settings)
    if fetch_weights and settings.load_format != "dummy":
        locate(settings.model, settings.revision, weights=True, download_dir=settings.download_dir)
        if architecture and not pooler:  # the ranks search again, and report what they cannot use
            search_drafter(config, architecture, folder, settings.tensor_parallel_size)


def _warn_of_idle_overrides(settings: Settings, folder: Path, architecture: Architecture) -> None:
    from xpuray_worker.loading.checkpoint import read_config

    for name in settings.hf_overrides:
        others = {key: value for key, value in settings.hf_overrides.items() if key != name}
        with contextlib.suppress(ConfigError):  # the override may be what makes the config usable
            if name != "eos_token_id" and read_architecture(read_config(folder, others)) == architecture:
                logger.warning("%r in --hf-overrides changes nothing in this model. Check its spelling.", name)
