"""Prepared data on disk, under a key that covers everything that shaped it."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
from filelock import FileLock

from briskbert.base.errors import InputError
from briskbert.base.files import atomic, user_path, write_json
from briskbert.config.sections import DataOptions
from briskbert.data.examples import Array

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_HASHED_BYTES = 256 * 2**20  # larger inputs are known by path, size and times, so that a run starts at once
Facts = dict[str, Any]


def fingerprint(files: Sequence[Path]) -> list[Any]:
    stats = [file.stat() for file in files]
    if sum(stat.st_size for stat in stats) > _HASHED_BYTES:
        return [(str(f.resolve()), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for f, s in zip(files, stats, strict=True)]
    digests = []
    for file in files:
        try:
            with open(file, "rb") as stream:
                digests.append((file.suffixes, hashlib.file_digest(stream, "sha256").hexdigest()))
        except OSError as error:
            raise InputError(f"{file}: cannot be read ({error.strerror}). Check its permissions.") from None
    return digests


@dataclass(frozen=True)
class Entry:
    """A folder of flat arrays, and the facts that its maker recorded."""

    folder: Path
    facts: Facts

    def array(self, name: str, dtype: npt.DTypeLike) -> Array:
        path = self.folder / name
        return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)


@dataclass
class Cache:
    root: Path
    overwrite: bool = False
    _made: set[Path] = field(default_factory=set)

    @classmethod
    def of(cls, options: DataOptions) -> "Cache":
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "briskbert"
        return cls(user_path(options.cache_dir or default), options.overwrite_cache)

    def get(self, kind: str, key: Sequence[Any], make: Callable[[Path], Facts]) -> Entry:
        """The entry for `key`. If it is missing or damaged, one process calls `make` on an empty folder."""
        digest = hashlib.sha256(json.dumps([FORMAT_VERSION, *key]).encode()).hexdigest()
        folder = self.root / f"{kind}-{digest[:24]}"
        stale = self.overwrite and folder not in self._made
        if not stale and (entry := _open(folder)):
            return entry
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.root / f".{folder.name}.lock").acquire()
        except OSError as error:
            raise InputError(
                f"{self.root}: cannot write there ({error.strerror}). Choose another --cache-dir."
            ) from None
        with lock:
            if not stale and (entry := _open(folder)):  # made while this process waited
                return entry
            with atomic(folder) as scratch:
                scratch.mkdir()
                facts = make(scratch)
                sizes = {file.name: file.stat().st_size for file in scratch.iterdir()}
                write_json(
                    scratch / "manifest.json", {"format_version": FORMAT_VERSION, "sizes": sizes, "facts": facts}
                )
        self._made.add(folder)
        return Entry(folder, json.loads(json.dumps(facts)))


def _open(folder: Path) -> Entry | None:
    try:
        manifest = json.loads((folder / "manifest.json").read_text("utf-8"))
        if all((folder / name).stat().st_size == size for name, size in manifest["sizes"].items()):
            return Entry(folder, manifest["facts"])
    except (OSError, ValueError, KeyError):
        pass
    return None
