"""The Ray Serve application: one model's replicas, or a front with a deployment for each of several models."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import psutil
from ray import serve

from xpuray.cluster.environment import operator_variables
from xpuray.cluster.ray_internals import HEAD_RESOURCE
from xpuray.config.models import Model, parse_models
from xpuray.config.settings import Settings
from xpuray.serve.replica import LAST_EVENTS_S, Replica, RoutedReplica
from xpuray.serve.replicas.on_serve import deployment_options
from xpuray_worker.config import ConfigError

MAX_ONGOING_REQUESTS = 100_000  # the supervisor's queue is the real bound, and /health must get past a full one
HEALTH_PERIOD_S = 3.0  # Serve notices a dead replica at its next check, and a failed one at the third
QUIET_LOGS = {"log_level": "WARNING", "enable_access_log": False}
# Beside the proxy. Streams live in the replica, so there they outlast the loss of any other host.
ON_THE_HEAD = {"num_cpus": 0, "resources": {HEAD_RESOURCE: 0.001}}


def build(arguments: Mapping[str, Any]) -> serve.Application:
    """The builder for `serve run` and Serve's config files. Its arguments are the settings."""
    models = parse_models(arguments)
    if misplaced := sorted({"host", "port", "ssl_certfile", "ssl_keyfile"} & models[0].settings.model_fields_set):
        raise ConfigError(f"Serve owns the listening socket: move {' and '.join(misplaced)} to its http_options.")
    # As this process was born, since Ray puts an OMP_NUM_THREADS of its own into the task that runs a builder.
    return application(models, psutil.Process().environ(), attended=False)


def application(models: Sequence[Model], environ: Mapping[str, str], *, attended: bool) -> serve.Application:
    """If `attended`, the caller has checked the models, and will ask the replicas how start-up goes and report it."""
    settings, operator = models[0].settings, operator_variables(environ)
    if len(models) > 1:
        return _with_a_front(models, operator, attended)
    size = settings.data_parallel_size
    ingress = serve.ingress()(RoutedReplica if size > 1 else Replica)
    deployment = _deployment("xpuray", ingress, settings, deployment_options(size, ON_THE_HEAD))
    app: serve.Application = deployment.bind(settings, operator, attended)
    return app


def deployment_name(number: int) -> str:
    """Of an entry in the list of models, counted from 1. The Ray watchdog knows replicas by the first word."""
    return f"xpuray.{number}"


def _with_a_front(models: Sequence[Model], operator: dict[str, str], attended: bool) -> serve.Application:
    from xpuray.serve.front.deployments import Front, ModelReplica  # late, since one model needs none of it

    server_id, handles = secrets.token_hex(8), []
    for number, model in enumerate(models, 1):
        options = deployment_options(model.settings.data_parallel_size, ON_THE_HEAD)
        deployment = _deployment(deployment_name(number), ModelReplica, model.settings, options)
        handles.append(deployment.bind(model, number, server_id, operator, attended))
    front = _deployment("xpuray", serve.ingress()(Front), models[0].settings, {})
    app: serve.Application = front.bind(models, handles, server_id, operator, attended)
    return app


def _deployment(name: str, replica: Any, settings: Settings, options: Mapping[str, Any]) -> Any:
    return serve.deployment(
        name=name,
        max_ongoing_requests=MAX_ONGOING_REQUESTS,
        ray_actor_options=ON_THE_HEAD,
        logging_config=QUIET_LOGS,
        health_check_period_s=HEALTH_PERIOD_S,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=settings.shutdown_timeout + LAST_EVENTS_S,
        **options,
    )(replica)
