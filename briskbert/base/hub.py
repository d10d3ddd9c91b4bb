"""Files from the Hugging Face hub. A cached file is used without asking the network."""

import contextlib
import logging
import re
from pathlib import Path

from briskbert.base.errors import InputError, first_line

log = logging.getLogger(__name__)

_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FILE_SUFFIXES = (".txt", ".json", ".onnx", ".pt", ".pth", ".bin", ".ckpt", ".pb", ".safetensors", ".index")


def is_hub_name(name: str) -> bool:
    """Whether a name that is no local path may be a model on the hub."""
    return bool(_NAME.fullmatch(name)) and not name.endswith(_FILE_SUFFIXES)


class ModelFiles:
    """The files of one model, in a local folder or on the hub."""

    def __init__(self, source: Path | str) -> None:
        self.source = source
        self.excuse = ""  # a sentence on why a file that seems to be missing may exist after all

    def __str__(self) -> str:
        return str(self.source)

    def first(self, *names: str) -> Path | None:
        """The first of these files that the model has."""
        for name in names:
            if Path(name).name != name or name in ("", ".."):
                raise InputError(f"{self}: it names the file {name!r}, outside its own folder. Get a sound copy.")
            path = self.source / name if isinstance(self.source, Path) else self._download(name)
            if path and path.is_file():
                return path
        return None

    def _download(self, name: str) -> Path | None:
        import huggingface_hub
        from huggingface_hub import errors

        repository = str(self.source)
        try:
            cached = huggingface_hub.try_to_load_from_cache(repository, name)
            if cached is not None:  # a path, or the record that there is no such file
                return Path(cached) if isinstance(cached, str) else None
            logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
            log.debug(f"Fetching {name} of {repository}.")
            return Path(huggingface_hub.hf_hub_download(repository, name))
        except errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # the HTTP client's errors share no base with the hub's
            # Offline, or behind a mirror that reports a missing file as a failure, the cached files have to do.
            missing = getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404
            if missing and name != "config.json" and (config := self._download("config.json")):
                _remember_missing(config.parent, name)
                return None
            if isinstance(huggingface_hub.try_to_load_from_cache(repository, "config.json"), str):
                self.excuse = self.excuse or f" The hub did not serve its {name} ({first_line(error)})."
                return None
            raise InputError(
                f"{repository}: no such file or folder here, and the Hugging Face hub did not serve its {name} "
                f"({first_line(error)}). Check the name and the connection, or give a local folder."
            ) from None


def _remember_missing(snapshot: Path, name: str) -> None:
    """In the cache's own way. Behind a mirror the client does not, and offline it would retry for half a minute."""
    mark = snapshot.parents[1] / ".no_exist" / snapshot.name / name
    with contextlib.suppress(OSError):  # a cache that is read-only
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()
