"""Reads what a model's files say of its size. It fetches no weights."""

from contextlib import suppress

from xpuray.config.models import Model
from xpuray.hardware.packing.needs import Description
from xpuray_worker.config import ConfigError, SpeculativeConfig
from xpuray_worker.models.encoder import read_encoder
from xpuray_worker.models.vision import read_tower


def describe(model: Model) -> Description:
    # Imported late, because the hub's library reads HF_* on import.
    from xpuray_worker.loading.checkpoint import locate, read_config
    from xpuray_worker.loading.drafters import search_drafter
    from xpuray_worker.loading.pooling import find_pooler, read_decoder

    settings = model.settings
    folder = locate(settings.model, settings.revision, weights=False, download_dir=settings.download_dir)
    stated, pooler = read_config(folder, settings.hf_overrides), find_pooler(folder, settings)
    if pooler and pooler.is_encoder:
        return Description(model, read_encoder(stated), pooler)
    architecture = read_decoder(folder, settings)
    if pooler:
        return Description(model, architecture, pooler, SpeculativeConfig(method="none"))
    search = search_drafter(settings.engine_config("cpu").replace(load_format="dummy"), architecture, folder, 1)
    tower = None
    with suppress(ConfigError):  # the ranks leave it out too, and say why
        tower = read_tower(stated) if settings.max_images else None
    drafter = search.found.architecture if search.found else None
    return Description(model, architecture, None, search.asked, drafter, tower)
