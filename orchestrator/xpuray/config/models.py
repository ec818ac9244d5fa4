"""The `models` list: several models on one port, each with its own settings."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from xpuray.config.logs import about_model
from xpuray.config.setting_errors import placed
from xpuray.config.settings import SERVER_ONLY, Settings, parse_settings, spell_keys
from xpuray.config.spellings import truth_of
from xpuray_worker.config import ConfigError

MODELS = "models"
MAX_MODELS = 64

_SHARE = "gpu_memory_utilization"
_OF_ONE_MODEL = ("model", "served_model_name", "lora_modules")
_OF_EITHER = ("max_num_queued_seqs", "runtime_lora_dir", "enable_log_requests")
_OF_THE_SERVER = tuple(name for name in SERVER_ONLY if name not in (*_OF_ONE_MODEL, *_OF_EITHER))

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    """Its settings hold the server's too, which are the same for every model."""

    settings: Settings
    on_demand: bool = False
    card_share: float | None = None  # the `gpu_memory_utilization` of the entry itself

    @property
    def name(self) -> str:
        return self.settings.model_names[0]

    @property
    def names(self) -> tuple[str, ...]:
        """With those of the adapters that it starts with."""
        return (*self.settings.model_names, *(module.name for module in self.settings.lora_modules))


@dataclass(frozen=True)
class Entry:
    """An item of the list, with its places if it comes from a file."""

    values: Mapping[str, Any]
    places: Mapping[str, str] = field(default_factory=dict)
    place: str | None = None


def parse_models(
    values: Mapping[str, Any],
    places: Mapping[str, str] | None = None,
    flags: Mapping[str, Any] | None = None,
    environ: Mapping[str, str] = os.environ,
) -> tuple[Model, ...]:
    """One model if `values` has no list. The other values are the entries' defaults, and `flags` win over both."""
    shared, flags = spell_keys(values, places), flags or {}
    places = {name: place for name, place in (places or {}).items() if name not in flags}
    if MODELS not in shared:
        return (Model(parse_settings(shared | dict(flags), places, environ)),)
    entries = _entries(shared.pop(MODELS), places)
    if stray := [name for name in _OF_ONE_MODEL if name in shared or name in flags]:
        problems = {name: f"{name} is given beside a list of models. Move it into an entry." for name in stray}
        raise ConfigError(placed(problems, places))
    models: list[Model] = []
    for number, entry in enumerate(entries, 1):
        models.append(_parse_entry(entry, number, Entry(shared, places), flags, environ))
        _check_names(models, _where(entry, number))
    if len(models) > 1:
        return tuple(_with_ceiling(model, _ceiling(shared, places)) for model in models)
    if models[0].on_demand:
        logger.warning("on_demand has no effect on a server's only model.")
    return (Model(models[0].settings),)


def _entries(listed: object, places: Mapping[str, str]) -> list[Entry]:
    if not (
        isinstance(listed, list | tuple)
        and 1 <= len(listed) <= MAX_MODELS
        and all(isinstance(item, Entry | Mapping) for item in listed)
    ):
        message = f"models should be a list of 1 to {MAX_MODELS} entries, each with settings such as `model: NAME`."
        raise ConfigError(placed({MODELS: message}, places))
    return [item if isinstance(item, Entry) else Entry(item) for item in listed]


def _parse_entry(
    entry: Entry, number: int, shared: Entry, flags: Mapping[str, Any], environ: Mapping[str, str]
) -> Model:
    where = _where(entry, number)
    try:
        own = spell_keys(entry.values)
    except ConfigError as error:
        raise ConfigError(f"{where}: {error}") from None
    values = {**shared.values, **own, **flags}
    lines = {name: line for name, line in {**shared.places, **entry.places}.items() if name not in flags}
    places = {name: _where(entry, number, lines.get(name)) for name in (*Settings.model_fields, *values)}
    places |= {name: lines[name] for name in _OF_THE_SERVER if name in lines}
    if stray := [name for name in (*_OF_THE_SERVER, MODELS) if name in own]:
        at = _where(entry, number, entry.places.get(stray[0]))
        raise ConfigError(f"{at}: {stray[0]} is one for the whole server. Move it out of the list of models.")
    if not own.get("model"):
        raise ConfigError(f"{where}: It names no model. Add `model: NAME`.")
    try:
        on_demand = truth_of("on_demand", values.pop("on_demand", False))
    except ConfigError:
        raise ConfigError(f"{places['on_demand']}: on_demand should be true or false.") from None
    with about_model(str(own["model"])):
        settings = parse_settings(values, places, environ)
    if on_demand and settings.data_parallel_size > 1:
        raise ConfigError(f"{places['on_demand']}: A model on demand has one replica. Remove data_parallel_size.")
    has_share = _SHARE in own and _SHARE not in flags
    return Model(settings, on_demand, settings.gpu_memory_utilization if has_share else None)


def _with_ceiling(model: Model, ceiling: float) -> Model:
    """An entry's own share is for the packing. Its ranks are held to the limit for all that is on a card."""
    if model.card_share is None:
        return model
    return replace(model, settings=model.settings.model_copy(update={_SHARE: max(ceiling, model.card_share)}))


def _ceiling(shared: Mapping[str, Any], places: Mapping[str, str]) -> float:
    given = {name: value for name, value in shared.items() if name == _SHARE}
    return parse_settings({"model": MODELS, **given}, places, {}).gpu_memory_utilization


def _where(entry: Entry, number: int, line: str | None = None) -> str:
    model = entry.values.get("model")
    which = f"{number} of models" + (f" ({model})" if isinstance(model, str) and model else "")
    return f"{line}, entry {which}" if (line := line or entry.place) else f"Entry {which}"


def _check_names(models: Sequence[Model], where: str) -> None:
    *earlier, last = models
    if "" in last.names:
        raise ConfigError(f"{where}: A served_model_name is empty. Give a name, or leave the setting out.")
    for number, other in enumerate(earlier, 1):
        for name in last.names:
            if name in other.names:
                raise ConfigError(
                    f"{where}: The name {name!r} is taken by entry {number}. "
                    "Give each model a served_model_name of its own, and each adapter a name of its own."
                )
