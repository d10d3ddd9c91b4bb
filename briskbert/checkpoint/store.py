"""A run's resumable checkpoints: `checkpoints/step-N/` is a Hugging Face folder, the optimizer and the run's state."""

import json
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import google_crc32c

from briskbert.base.errors import InputError
from briskbert.base.files import PARTIAL, atomic, remove, write_json, write_text
from briskbert.checkpoint.huggingface import load_safetensors, save_safetensors
from briskbert.model.weights import Weights

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
LATEST, BEST = "latest_checkpointed_iteration.txt", "best_checkpointed_iteration.txt"
_STATE, _OPTIMIZER = "training_state.json", "optimizer.safetensors"


def _checksum(path: Path) -> str:
    checksum = google_crc32c.Checksum()
    with open(path, "rb") as stream:
        while block := stream.read(2**22):
            checksum.update(block)
    return str(checksum.hexdigest().decode())


def _state_checksum(state: Any) -> int:
    return int(google_crc32c.value(json.dumps(state, sort_keys=True).encode()))


class Store:
    def __init__(self, run_folder: Path) -> None:
        self.run_folder = run_folder
        self._folder = run_folder / "checkpoints"

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step}"

    def steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-(\d+)", path.name) for path in self._folder.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)

    def save(self, step: int, write_model: Callable[[Path], None], optimizer: Weights, state: dict[str, Any]) -> None:
        """The folder appears whole or not at all."""
        for leftover in self._folder.glob(f".*{PARTIAL}"):
            remove(leftover)
        with atomic(self.path(step)) as scratch:
            write_model(scratch)
            save_safetensors(optimizer, scratch / _OPTIMIZER)
            content = {
                "format_version": FORMAT_VERSION,
                "state": state,
                "state_crc32c": _state_checksum(json.loads(json.dumps(state))),
                "crc32c": {file.name: _checksum(file) for file in sorted(scratch.iterdir())},
            }
            write_json(scratch / _STATE, content)

    def point_to(self, latest: int, best: int | None) -> None:
        write_text(self.run_folder / LATEST, f"{latest}\n")
        if best is not None and self.path(best).is_dir():
            write_text(self.run_folder / BEST, f"{best}\n")

    def prune(self, keep: int, newest: int, best: int | None) -> None:
        """Keep the last so many up to `newest`, and the best. Later ones are damaged, and were passed over."""
        for step in [step for step in self.steps() if step <= newest][:-keep] if keep else []:
            if step != best:
                doomed = self.path(step).with_name(f".old-{step}{PARTIAL}")
                self.path(step).rename(doomed)  # so that a kill leaves no half of it under its name
                remove(doomed)

    def damage(self, step: int) -> str | None:
        """What is wrong with a checkpoint, if anything."""
        folder = self.path(step)
        try:
            content = json.loads((folder / _STATE).read_text("utf-8"))
            if content["format_version"] > FORMAT_VERSION:
                raise InputError(f"{folder}: written by a newer briskbert. Upgrade to open it.")
            if _state_checksum(content["state"]) != content["state_crc32c"]:
                return f"{_STATE} is damaged"
            wrong = [
                name for name, checksum in content["crc32c"].items() if _checksum(folder / Path(name).name) != checksum
            ]
        except FileNotFoundError as error:
            return f"{Path(error.filename).name} is missing"
        except (ValueError, KeyError, TypeError, AttributeError):
            return f"{_STATE} is damaged"
        return f"{wrong[0]} is damaged or cut short" if wrong else None

    def newest_whole(self) -> int | None:
        for step in reversed(self.steps()):
            damage = self.damage(step)
            if damage is None:
                return step
            log.warning(f"{self.path(step)}: {damage}, so this checkpoint is passed over.")
        return None

    def state(self, step: int) -> dict[str, Any]:
        state: dict[str, Any] = json.loads((self.path(step) / _STATE).read_text("utf-8"))["state"]
        return state

    def optimizer(self, step: int) -> Weights:
        return load_safetensors(self.path(step) / _OPTIMIZER)
