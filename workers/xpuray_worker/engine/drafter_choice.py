"""Loads the drafter on every rank of the last stage or on none, and only if it fits."""

import zlib
from collections.abc import Callable
from dataclasses import replace

from xpuray_kernels.ops.interface import UnsupportedError
from xpuray_kernels.out_of_memory import is_out_of_memory
from xpuray_worker.config import ConfigError
from xpuray_worker.device import Device
from xpuray_worker.distributed.interface import Collective
from xpuray_worker.distributed.numbers import gather_numbers
from xpuray_worker.layers.model import Model
from xpuray_worker.loading.drafters import Search, unusable
from xpuray_worker.models.drafters.found import FoundDrafter
from xpuray_worker.protocol.messages import Loading
from xpuray_worker.running.drafters.building import load_drafter
from xpuray_worker.running.drafters.interface import Drafter
from xpuray_worker.scheduling.sizing import Limits
from xpuray_worker.scheduling.speculation.fitting import Fit, Room

_ELSEWHERE = "The ranks did not all find and load it. Check its files on each host."


def choose_drafter(
    search: Search, room: Room, model: Model, device: Device, group: Collective, report: Callable[[Loading], None]
) -> tuple[Drafter | None, Fit]:
    """The fit has a sentence for whatever was left out."""
    asked, found, fallbacks = search
    outcome = f"{asked.method} {asked.model is None} {found and found.architecture.method}"
    if len(set(gather_numbers(zlib.crc32(outcome.encode()) >> 8, device, group))) > 1:
        asked, found = room.config.speculative_config.without_drafter(), None
        fallbacks = fallbacks or [unusable(room.config.speculative_config, _ELSEWHERE)]
    drafter, fit = None, room.fit(asked, found)
    if fit.found:
        report(Loading("weights"))
        drafter, problem = (
            _load(fit.found, model, device, room.limits) if room.split[group.rank].is_last else (None, None)
        )
        report(Loading("cache"))
        # This also waits for the ranks that share the card.
        if any(gather_numbers(problem is not None, device, group)):
            fit = room.fit(asked.without_drafter(), None)
            fallbacks = [*fallbacks, unusable(asked, problem or _ELSEWHERE)]
        elif (before := room.ranks[group.rank].free_bytes) is not None:
            free, _ = device.free_and_total_bytes() or (before, 0)
            fit = room.fit(asked, found, gather_numbers(max(0, before - free), device, group))
        if not fit.found:
            drafter = None
            device.release_memory()
        else:
            fallbacks = [*fallbacks, *model.parts.fallbacks]
    return drafter, replace(fit, fallbacks=[*fallbacks, *fit.fallbacks])


def _load(found: FoundDrafter, model: Model, device: Device, limits: Limits) -> tuple[Drafter | None, str | None]:
    try:
        return load_drafter(found, model, device, limits), None
    except ConfigError as error:
        return None, str(error)
    except UnsupportedError as error:
        return None, f"The chosen kernels cannot run it, as {error}. Pass --kernels triton."
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            return None, f"Its weights do not fit on {device.name}."
        raise
