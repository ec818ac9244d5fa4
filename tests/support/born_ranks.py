"""Run as a script with settings in JSON: places the ranks, starts their actors, and prints what each was born with."""

import asyncio
import json
import os
import sys
from pathlib import Path

from xpuray.cluster.runtime import ray_runtime
from xpuray.config.settings import parse_settings


async def environments(settings):
    from xpuray.cluster.actor import create_actor
    from xpuray.cluster.placement import place

    placement = await place(settings, os.environ)
    actors = [create_actor(placement, rank, is_disk_full=False) for rank in range(settings.world_size)]
    processes = await asyncio.gather(*(actor.identify.remote() for actor in actors))
    raw = [Path(f"/proc/{process.pid}/environ").read_text() for process in processes]
    return [dict(entry.split("=", 1) for entry in text.split("\0") if "=" in entry) for text in raw]


if __name__ == "__main__":
    settings = parse_settings(json.loads(sys.argv[1]))
    with ray_runtime(settings.device):
        Path(sys.argv[2]).write_text(json.dumps(asyncio.run(environments(settings))))
