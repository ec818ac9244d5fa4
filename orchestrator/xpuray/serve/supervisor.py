"""Puts a supervisor together with its executor on Ray, for a replica or for `LLM`."""

import os
from collections.abc import Mapping
from pathlib import Path

import msgspec

from xpuray.cluster.lease import Lease
from xpuray.cluster.ray_executor import RayExecutor
from xpuray.config.settings import Settings
from xpuray.supervision import incident_log
from xpuray.supervision.incident import Incident
from xpuray.supervision.supervisor import Supervisor
from xpuray_worker.protocol.messages import Capacity


def supervise_on_ray(
    settings: Settings,
    environ: Mapping[str, str] = os.environ,
    *,
    replica: int = 0,
    earlier: Capacity | None = None,
    lease: Lease | None = None,
) -> Supervisor:
    """Needs a connection to Ray. `environ` is the operator's environment, where that is not this process's."""
    path = Path(settings.incident_log).expanduser() if settings.incident_log else incident_log.default_path()

    def keep(incident: Incident) -> None:
        model = lease.model if lease else msgspec.UNSET
        incident_log.append(path, msgspec.structs.replace(incident, replica=replica, model=model))

    return Supervisor(settings, RayExecutor(settings, environ, replica, earlier, lease), keep)
