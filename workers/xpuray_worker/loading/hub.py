"""Fetches a repository's files from the Hugging Face hub, and knows when the cache holds them all.

Other programs fill the same cache one file at a time, so what a snapshot lacks may still be on the hub. Only the
commit's list of files tells. It is kept beside the snapshots, and with it a whole snapshot needs no network.
"""

import json
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path

from xpuray_worker.config import ConfigError

logger = logging.getLogger(__name__)

_LISTING_TIMEOUT_S = 10
_CACHED_LISTING_TIMEOUT_S = 3  # the cache may well do without an answer

# What sentence-transformers keeps beside a model. Without them an embedder would pool in another way, or would chat.
SENTENCE_FILES = (
    "modules.json",
    "sentence_*_config.json",
    "config_sentence_transformers.json",
    "*Pooling/config.json",
    "*LogitScore/config.json",
)

_shortfalls: dict[str, str] = {}


def shortfalls(*names: str | None) -> list[str]:
    """What this process had to do without when it last fetched these repositories."""
    return [text for name, text in _shortfalls.items() if name in names]


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None
    cache_dir: str | None

    def fetch(
        self, patterns: Sequence[str], is_usable: Callable[[Path], bool], check: Callable[[Sequence[str]], None]
    ) -> Path:
        """The snapshot, with `patterns` and `SENTENCE_FILES`. A cached one is completed at its own commit.

        `is_usable` says whether a cached snapshot will do when the hub cannot complete it.
        `check` sees the names of the repository's files before any is fetched, and may refuse them.
        """
        _shortfalls.pop(self.name, None)
        patterns = [*patterns, *SENTENCE_FILES]
        folder = self._cached()
        if folder is not None:
            names = _stored_listing(folder) or _listing_if_reachable(self.name, folder.name)
            if names is not None:
                check(names)
                return self._complete(folder, names, patterns, is_usable)
            if is_usable(folder):
                is_whole = (folder / "generation_config.json").is_file() and _has_chat_template(folder)
                if not is_whole and not _never_chats(folder):
                    self._fall_short(
                        f"The cached copy of {self.name} has no chat template or no generation config, and the hub "
                        "cannot be asked whether the model has them. If it does, start once with the network."
                    )
                return folder
        try:
            names = _listing(self.name, self.revision or "main", _LISTING_TIMEOUT_S)
        except Exception as error:  # the HTTP library's errors pass through, and differ between the client's versions
            raise self._explained(error) from error
        check(names)
        folder = self._download(self.revision, patterns)
        _store_listing(folder, names)
        return folder

    def _complete(
        self, folder: Path, names: Sequence[str], patterns: Sequence[str], is_usable: Callable[[Path], bool]
    ) -> Path:
        wanted = [name for name in names if _matches(name, patterns)]
        if missing := [name for name in wanted if not (folder / name).is_file()]:
            try:
                self._download(folder.name, patterns)
            except ConfigError as error:
                if not is_usable(folder) or any(_matches(name, SENTENCE_FILES) for name in missing):
                    raise
                self._fall_short(f"Going on without {', '.join(missing)}. {error}")
                return folder
        _store_listing(folder, names)
        return folder

    def _fall_short(self, message: str) -> None:
        _shortfalls[self.name] = message
        _warn_once(message)

    def _cached(self) -> Path | None:
        from huggingface_hub import snapshot_download

        with suppress(OSError, ValueError):
            return Path(
                snapshot_download(
                    self.name,
                    revision=self.revision,
                    cache_dir=self.cache_dir,
                    allow_patterns=[],
                    local_files_only=True,
                )
            )
        return None

    def _download(self, revision: str | None, patterns: Sequence[str]) -> Path:
        from huggingface_hub import snapshot_download

        try:
            return Path(
                snapshot_download(self.name, revision=revision, cache_dir=self.cache_dir, allow_patterns=list(patterns))
            )
        except Exception as error:
            raise self._explained(error) from error

    def _explained(self, error: Exception) -> ConfigError:
        from huggingface_hub import errors

        name = self.name
        if isinstance(error, errors.HFValidationError):
            text = f"{name!r} is neither a folder nor a hub name. Name a model's folder, or a hub model as OWNER/NAME."
        elif isinstance(error, errors.GatedRepoError):
            text = f"{name} is gated. Accept its terms on its hub page, then set HF_TOKEN to that account's token."
        elif isinstance(error, errors.RevisionNotFoundError):
            text = f"{name} has no revision {self.revision!r}. Give --revision a branch, a tag or a commit of it."
        elif isinstance(error, errors.RepositoryNotFoundError):
            text = f"There is no folder or hub model {name}. Check the name, and set HF_TOKEN if the model is private."
        elif isinstance(error, PermissionError):
            text = (
                f"{name} cannot be downloaded to {error.filename}: permission denied. "
                "Let this user write there, or name another folder with --download-dir."
            )
        else:
            text = (
                f"{name} is not a folder, is not whole in the cache, and could not be downloaded ({error}). "
                "Check the name, the network, HF_HUB_OFFLINE and the free disk space, or name a local folder."
            )
        return ConfigError(text)


def may_lack_files(folder: Path) -> bool:
    """Whether it is a snapshot that another program cached, and that could not be compared with the hub."""
    return folder.parent.name == "snapshots" and _stored_listing(folder) is None


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _listing(name: str, revision: str, timeout_s: float) -> Sequence[str]:
    from huggingface_hub import model_info

    return [file.rfilename for file in model_info(name, revision=revision, timeout=timeout_s).siblings or ()]


@lru_cache(maxsize=16)  # a process waits once for a hub that is out of reach
def _listing_if_reachable(name: str, commit: str) -> Sequence[str] | None:
    with suppress(Exception):
        return _listing(name, commit, _CACHED_LISTING_TIMEOUT_S) or None
    return None


def _listing_path(snapshot: Path) -> Path:
    return snapshot.parent.parent / "xpuray" / f"{snapshot.name}.json"


def _stored_listing(snapshot: Path) -> Sequence[str] | None:
    with suppress(OSError, ValueError, TypeError):
        return [str(name) for name in json.loads(_listing_path(snapshot).read_bytes())]
    return None


def _store_listing(snapshot: Path, names: Sequence[str]) -> None:
    """In a read-only cache, or after a torn write, the hub is merely asked again."""
    if _stored_listing(snapshot) != names:
        with suppress(OSError):
            _listing_path(snapshot).parent.mkdir(exist_ok=True)
            _listing_path(snapshot).write_text(json.dumps(names))


def _never_chats(folder: Path) -> bool:
    config = folder / "config.json"
    is_classifier = config.is_file() and b"ForSequenceClassification" in config.read_bytes()
    return is_classifier or (folder / "modules.json").is_file()


def _has_chat_template(folder: Path) -> bool:
    config = folder / "tokenizer_config.json"
    has_file = any((folder / name).is_file() for name in ("chat_template.jinja", "tekken.json"))
    return has_file or (config.is_file() and b'"chat_template"' in config.read_bytes())


@lru_cache(maxsize=16)
def _warn_once(message: str) -> None:
    logger.warning("%s", message)
