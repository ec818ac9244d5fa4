"""`xpuray serve`: checks the settings, starts Ray and Serve, and stays until the server ends."""

import argparse
import contextlib
import logging
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from xpuray.cli.serve.exits import STOP_SIGNALS, exit_on_loss, limit_stop
from xpuray.cli.serve.loading_display import LoadingDisplay
from xpuray.cluster.ray_watchdog import watch_this_node
from xpuray.cluster.runtime import find_cluster, ray_runtime
from xpuray.config.flags import add_settings_flags, models_from
from xpuray.config.listening import base_url, check_certificate, warn_if_open
from xpuray.config.logs import about_model, logging_to_stderr
from xpuray.config.models import Model
from xpuray.config.settings import Settings
from xpuray.hardware.cards import DeviceChoice
from xpuray.lora.registry import find_modules
from xpuray.serve.lifecycle import APP_NAME, running_serve
from xpuray.serve.preflight import check_cards, check_model, check_port
from xpuray_worker.config import ConfigError
from xpuray_worker.protocol.messages import Loading

STOP_DEADLINE_S = 25.0  # beyond the drain

_FILES = ("chat_template", "ssl_certfile", "ssl_keyfile")

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings_flags(parser)


@logging_to_stderr()
def run(arguments: argparse.Namespace) -> int:
    models = [replace(model, settings=_with_absolute_paths(model.settings)) for model in models_from(arguments)]
    settings = models[0].settings
    check_certificate(settings)
    warn_if_open(settings.host, settings)
    _interrupt_on_signals()
    is_private = find_cluster() is None  # a cluster of our own, so the ranks will run on this host
    if is_private:
        check_port(settings.host, settings.port)
    if len(models) > 1:
        device = _check_several(models, is_private=is_private)
    else:
        if is_private:
            settings = settings.model_copy(update={"device": check_cards(settings)})
        _check_files(settings, fetches=is_private)
        models, device = [Model(settings)], settings.device
    limit_stop(settings.shutdown_timeout + STOP_DEADLINE_S)
    with contextlib.suppress(KeyboardInterrupt):
        logger.info("Starting xpuray %s with %s.", version("xpuray"), ", ".join(model.name for model in models))
        logger.error("%s", _serve(models, device))
        return 1
    return 0


def _check_files(settings: Settings, *, fetches: bool) -> None:
    check_model(settings, fetch_weights=fetches)
    if fetches:
        find_modules(settings)


def _check_several(models: Sequence[Model], *, is_private: bool) -> DeviceChoice:
    """All that can be refused without weights comes before the first download."""
    from xpuray.hardware.packing.needs import device_of  # late, since `--help` has no use for them
    from xpuray.hardware.packing.this_host import pack_here

    for model in models:
        with _naming(model):
            _check_files(model.settings, fetches=False)
    device = device_of(models)
    if is_private:
        one_rank = dict.fromkeys(("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"), 1)
        check_cards(models[0].settings.model_copy(update={"device": device, **one_rank}))  # the packing counts them
        pack_here(models, os.environ)
        for model in models:
            with _naming(model):
                _check_files(model.settings, fetches=True)
    return device


@contextlib.contextmanager
def _naming(model: Model) -> Iterator[None]:
    try:
        with about_model(model.name):
            yield
    except ConfigError as error:
        raise ConfigError(f"{model.name} cannot be served. {error}") from None


def _serve(models: Sequence[Model], device: DeviceChoice) -> str:
    """Runs until it is interrupted, or returns what went wrong."""
    settings = models[0].settings
    environ = dict(os.environ)
    with contextlib.ExitStack() as stack:
        with LoadingDisplay() as display:
            display.show(Loading("Starting Ray"))
            cluster = stack.enter_context(ray_runtime(device))
            from xpuray.cluster.ray_internals import relay_worker_logs  # Ray is imported after its switches are set

            relay_worker_logs()
            _interrupt_on_signals()  # again, as Ray has put in handlers of its own
            stack.callback(watch_this_node(exit_on_loss).close)
            from ray import serve

            from xpuray.app import QUIET_LOGS, application, deployment_name
            from xpuray.cli.serve import following

            logging.getLogger("ray.serve").setLevel(logging.WARNING)
            display.show(Loading(f"Starting Serve on the Ray cluster at {cluster}" if cluster else "Starting Serve"))
            stack.enter_context(running_serve(cluster, settings, QUIET_LOGS))
            target = serve.RunTarget(application(models, environ, attended=True), name=APP_NAME)
            (ingress,) = serve.run_many([target], wait_for_applications_running=False)
            behind_front = {
                model.name: serve.get_deployment_handle(deployment_name(number), APP_NAME)
                for number, model in enumerate(models if len(models) > 1 else (), 1)
            }
            outcomes = following.follow_start_up({"": ingress, **behind_front}, display, settings.shutdown_timeout)
        for name, outcome in outcomes.items():
            if outcome.error:
                return f"{name} did not start. {outcome.error}" if name else outcome.error
        for name in behind_front or [""]:
            print(f"Serving {name or models[0].name} at {base_url(settings)}/v1 ({outcomes[name].summary})", flush=True)
        return following.follow_server(list(behind_front.values()) or [ingress], settings.shutdown_timeout)


def _interrupt_on_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)


def _with_absolute_paths(settings: Settings) -> Settings:
    """The processes of a cluster that we join have another working directory."""
    folders = {key: _absolute(getattr(settings, key)) for key in ("model", "tokenizer", "runtime_lora_dir")}
    if settings.generation_config not in ("auto", "vllm"):
        folders["generation_config"] = _absolute(settings.generation_config)
    files = {key: _absolute(getattr(settings, key), os.path.isfile) for key in _FILES}
    files["incident_log"] = _absolute(settings.incident_log, lambda _: True)  # the first incident creates it
    modules = tuple(module.model_copy(update={"path": _absolute(module.path)}) for module in settings.lora_modules)
    others = {"lora_modules": modules, "served_model_name": settings.model_names}
    return settings.model_copy(update={**folders, **files, **others})


def _absolute(name: str | None, exists: Callable[[str], bool] = os.path.isdir) -> str | None:
    return str(Path(path).absolute()) if name and exists(path := os.path.expanduser(name)) else name
