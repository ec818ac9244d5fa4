"""The names that a request may give as its model: the base model's, and those of the loaded adapters."""

import dataclasses
import reprlib
from typing import TYPE_CHECKING, NamedTuple

from xpuray.config.settings import LoraModule, Settings
from xpuray.errors import RequestError
from xpuray.lora.files import AdapterError, weight_file
from xpuray.lora.locating import locate_adapter
from xpuray.lora.spool import Adapter, Spool
from xpuray_worker.config import ConfigError
from xpuray_worker.loading.checkpoint import locate, read_config
from xpuray_worker.models import read_architecture

if TYPE_CHECKING:
    from xpuray.lora.base_model import Base

MAX_ADAPTERS = 512  # each holds a file open
_NAMES_IN_A_MESSAGE = 8


class Served(NamedTuple):
    name: str
    adapter: Adapter | None = None
    source: str | None = None  # the adapter's folder or hub name


class AdapterRegistry:
    """Any thread may look a name up, while one at a time loads or unloads."""

    def __init__(self, settings: Settings, spool: Spool) -> None:
        self._settings = settings
        self.spool = spool
        self._adapters: dict[str, Served] = {}
        # Now and not at the first load, where importing torch would stall the open streams.
        self._base = _describe_base(settings) if settings.enable_lora else None
        for module in settings.lora_modules:
            try:
                self.load(module)
            except RequestError as error:
                raise ConfigError(str(error)) from None

    @property
    def adapters(self) -> list[Served]:
        return list(self._adapters.values())

    def find(self, name: str | None) -> Served:
        base_names = self._settings.model_names
        if not name or name in base_names:
            return Served(name or base_names[0])
        if served := self._adapters.get(name):
            return served
        names = [*base_names, *self._adapters]
        others = ", or see /v1/models" if len(names) > _NAMES_IN_A_MESSAGE else ""
        known = " or ".join(names[:_NAMES_IN_A_MESSAGE]) + others
        message = f"The model {reprlib.repr(name)} is not served here. Ask for {known}."
        raise RequestError(message, "model", status=404, code="model_not_found")

    def load(self, module: LoraModule, *, replace: bool = False, is_for_a_client: bool = False) -> Served:
        """Requests that are open under a replaced name keep the weights that they began with."""
        self.check_room(module.name, replace)
        return self.put(module.name, self.read(module, is_for_a_client=is_for_a_client), module.path)

    def read(self, module: LoraModule, *, is_for_a_client: bool) -> Adapter:
        """Checks and copies an adapter, and gives it no name yet."""
        # These bring torch, which a server without adapters need not import.
        from xpuray.lora.reading import read_adapter
        from xpuray_worker.loading.lora.parts import encode_parts

        if self._base is None:
            raise RequestError("Adapters are switched off. Set enable_lora (--enable-lora).", "lora_request")
        try:
            folder, max_rank = locate_adapter(module.path, self._settings.download_dir), self._settings.max_lora_rank
            base = dataclasses.replace(self._base, may_compare_files=not is_for_a_client)
            stated = None if is_for_a_client and self._is_alias(module.base_model_name) else module.base_model_name
            factors, changes_tower = read_adapter(folder, base, max_rank, stated_base=stated)
            return self.spool.keep(encode_parts(factors), changes_tower=changes_tower)
        except AdapterError as error:
            raise RequestError(f"The adapter {module.name!r} cannot be loaded. {error}", "lora_path") from None
        except OSError as error:
            message = f"The adapter {module.name!r} cannot be copied ({error}). Make room in TMPDIR."
            raise RequestError(message, "lora_path", status=507) from None

    def _is_alias(self, name: str | None) -> bool:
        """A served name such as `chat` picks one of several models, and says nothing of what was trained."""
        return name in self._settings.model_names and name != self._settings.model and "/" not in (name or "")

    def put(self, name: str, adapter: Adapter, source: str) -> Served:
        _take_name_from(self._adapters.get(name))
        adapter.names |= {name}
        self._adapters[name] = served = Served(name, adapter, source)
        return served

    def unload(self, name: str) -> None:
        """Its open requests go on to their end."""
        self.check_loaded(name)
        _take_name_from(self._adapters.pop(name))

    def check_loaded(self, name: str) -> None:
        if name not in self._adapters:
            message = f"No adapter is loaded as {reprlib.repr(name)}. See /v1/models for those that are."
            raise RequestError(message, "lora_name", status=404, code="model_not_found")

    def check_room(self, name: str, replace: bool) -> None:
        if name in self._settings.model_names:
            raise RequestError(f"{name!r} is the base model's name. Give the adapter another.", "lora_name")
        if name in self._adapters and not replace:
            message = f"An adapter is loaded as {name!r} already. Use another name, or set load_inplace to replace it."
            raise RequestError(message, "lora_name")
        if name not in self._adapters and len(self._adapters) >= MAX_ADAPTERS:
            raise RequestError(f"{MAX_ADAPTERS} adapters are loaded, which is the limit. Unload one.", "lora_name")


def find_modules(settings: Settings) -> None:
    """Raises a `ConfigError` for a wrong path, without waiting for the model to load."""
    for module in settings.lora_modules:
        try:
            weight_file(locate_adapter(module.path, settings.download_dir))
        except AdapterError as error:
            raise ConfigError(f"The adapter {module.name!r} cannot be loaded. {error}") from None


def _take_name_from(served: Served | None) -> None:
    if served and served.adapter:
        served.adapter.names -= {served.name}


def _describe_base(settings: Settings) -> "Base":
    from xpuray.lora.base_model import Base

    has_weights = settings.load_format != "dummy"
    folder = locate(settings.model, settings.revision, weights=has_weights, download_dir=settings.download_dir)
    return Base(settings.model, folder, read_architecture(read_config(folder, settings.hf_overrides)), has_weights)
