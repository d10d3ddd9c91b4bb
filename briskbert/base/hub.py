"""Files from the Hugging Face hub. A cached file is used without asking the network."""

import contextlib
import logging
import re
from pathlib import Path

from briskbert.base.errors import InputError, first_line

_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FILE_SUFFIXES = (".txt", ".json", ".onnx", ".pt", ".pth", ".bin", ".ckpt", ".pb", ".safetensors", ".index")


def is_hub_name(name: str) -> bool:
    """Whether a name that is no local path may be a model on the hub."""
    return bool(_NAME.fullmatch(name)) and not name.endswith(_FILE_SUFFIXES)


class ModelFiles:
    """The files of one model, in a local folder or on the hub."""

    def __init__(self, source: Path | str) -> None:
        self.source = source
        self._snapshot: Path | None = None  # of the first file, so that the others come from the same commit

    def __str__(self) -> str:
        return str(self.source)

    @property
    def is_local(self) -> bool:
        return isinstance(self.source, Path)

    def first(self, *names: str, folder: str = "") -> Path | None:
        """The first of these files that the model has. A file that the hub fails to serve is an error, not absent."""
        for name in names:
            parts = [folder, name] if folder else [name]
            inside = "/".join(parts)
            if any(Path(part).name != part or part in ("", "..") for part in parts):
                raise InputError(f"{self}: it names the file {inside!r}, outside its own folder. Get a sound copy.")
            path = self.source / inside if isinstance(self.source, Path) else self._download(inside)
            if path and path.is_file():
                self._snapshot = self._snapshot or path.parents[len(parts) - 1]
                return path
        return None

    def _download(self, name: str) -> Path | None:
        import huggingface_hub

        repository, commit = str(self.source), self._snapshot.name if self._snapshot else None
        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        try:
            cached = huggingface_hub.try_to_load_from_cache(repository, name, revision=commit)
            found = cached or huggingface_hub.hf_hub_download(repository, name, revision=commit)
            return Path(found) if isinstance(found, str) else None  # or the cache's record that there is no such file
        except huggingface_hub.errors.GatedRepoError:
            raise InputError(
                f"{repository}: a gated model. Accept its terms on the hub, then run `hf auth login` or set HF_TOKEN."
            ) from None
        except huggingface_hub.errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # the HTTP client's errors share no base with the hub's
            if self._snapshot and getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:
                _remember_missing(self._snapshot, name)
                return None
            raise InputError(
                f"{repository}: no such file or folder here, and the Hugging Face hub did not serve its {name} "
                f"({first_line(error)}). Check the name and the connection and try again, or give a local folder. "
                "A private model needs `hf auth login` or HF_TOKEN."
            ) from None


def _remember_missing(snapshot: Path, name: str) -> None:
    """In the cache's own way, which the client skips for a mirror's plain 404. The model then opens offline."""
    mark = snapshot.parents[1] / ".no_exist" / snapshot.name / name
    with contextlib.suppress(OSError):  # a cache that is read-only
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()
