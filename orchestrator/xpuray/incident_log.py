"""Incidents on disk: JSON Lines, each line with its format's version."""

import os
from pathlib import Path

import msgspec

from xpuray.supervision.incident import FORMAT_VERSION, Incident

MAX_FILE_BYTES = 8 << 20  # a full file is renamed, in place of the one renamed before


def default_path() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "xpuray", "incidents.jsonl")


def append(path: Path, incident: Incident) -> None:
    line = msgspec.json.encode(incident) + b"\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and path.stat().st_size + len(line) > MAX_FILE_BYTES:
        path.replace(_older(path))
    with path.open("a+b") as file:
        size = file.tell()
        is_torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"  # by a power cut or a full disk
        file.write(b"\n" * is_torn + line)


def read(path: Path) -> tuple[list[Incident], list[str]]:
    """The incidents, oldest first, and a sentence for each line that could not be read."""
    incidents, problems = [], []
    for file in (_older(path), path):
        for number, line in enumerate(file.read_bytes().splitlines() if file.exists() else [], 1):
            try:
                version = msgspec.json.decode(line, type=_Versioned).version
                if version > FORMAT_VERSION:
                    problems.append(f"{file}:{number} has format {version}. A later xpuray can read it.")
                else:
                    incidents.append(msgspec.json.decode(line, type=Incident))
            except msgspec.DecodeError as error:
                problems.append(f"{file}:{number} is damaged: {error}.")
    return sorted(incidents, key=lambda incident: incident.time), problems


class _Versioned(msgspec.Struct):
    version: int


def _older(path: Path) -> Path:
    return path.with_name(path.name + ".1")
