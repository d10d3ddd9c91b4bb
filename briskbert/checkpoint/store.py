"""A run's resumable checkpoints: `checkpoints/step-N/` is a Hugging Face folder, the optimizer and the run's state."""

import json
import logging
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import google_crc32c

from briskbert.base.errors import InputError
from briskbert.base.files import PARTIAL, atomic, checksum, contents, remove, write_json, write_text
from briskbert.base.ownership import MARK, in_the_way, is_marked, json_object, mark
from briskbert.base.text import read_text
from briskbert.checkpoint.huggingface import MODEL_FILES

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
LATEST, BEST = "latest_checkpointed_iteration.txt", "best_checkpointed_iteration.txt"
_STATE, OPTIMIZER_FILE = "training_state.json", "optimizer.safetensors"
PLAIN_HEAD_FILE = "uncalibrated.safetensors"  # the classifier from which training goes on, if the model's is calibrated
_FILES = (*MODEL_FILES, _STATE, OPTIMIZER_FILE, PLAIN_HEAD_FILE, MARK)


def _state_checksum(state: Any) -> int:
    return int(google_crc32c.value(json.dumps(state, sort_keys=True).encode()))


class Store:
    def __init__(self, run_folder: Path) -> None:
        self.run_folder = run_folder
        self._folder = run_folder / "checkpoints"

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step}"

    def _numbered(self) -> dict[int, bool]:
        """Whether each step's folder is ours: by its mark, or by the state that release 0.1.0 left there."""
        found = {}
        for path in self._folder.glob("step-*"):
            if match := re.fullmatch(r"step-(0|[1-9]\d*)", path.name):
                found[int(match[1])] = is_marked(path) or "state_crc32c" in json_object(path / _STATE)
        return found

    def steps(self) -> list[int]:
        return sorted(step for step, is_ours in self._numbered().items() if is_ours)

    def refuse_foreign(self, steps: range) -> None:
        for step, is_ours in self._numbered().items():
            if step in steps and not is_ours:
                raise in_the_way(self.path(step), "--run-dir")

    def save(self, step: int, write: Callable[[Path], None], state: dict[str, Any]) -> None:
        """`write` puts the model and the optimizer's file into the folder, which appears whole or not at all."""
        self.refuse_foreign(range(step, step + 1))
        for leftover in self._folder.glob(f".*{PARTIAL}"):
            remove(leftover)
        with atomic(self.path(step), _FILES) as scratch:
            write(scratch)
            content = {
                "format_version": FORMAT_VERSION,
                "state": state,
                "state_crc32c": _state_checksum(json.loads(json.dumps(state))),
                "crc32c": {name: checksum(scratch / name) for name in sorted(contents(scratch))},
            }
            write_json(scratch / _STATE, content)
            mark(scratch)

    def point_to(self, latest: int, best: int | None) -> None:
        write_text(self.run_folder / LATEST, f"{latest}\n")
        if best is not None and self.path(best).is_dir():
            write_text(self.run_folder / BEST, f"{best}\n")
        else:
            (self.run_folder / BEST).unlink(missing_ok=True)

    def best(self) -> Path:
        """For RUN/best."""
        step = read_text(self.run_folder / BEST).strip() if (self.run_folder / BEST).is_file() else ""
        problem = self.damage(int(step)) if step.isdecimal() else "the run has not saved a validated step"
        if problem:
            raise InputError(
                f"{self.run_folder / 'best'}: {problem}. Give {self.run_folder} itself for its final model."
            )
        return self.path(int(step))

    def prune(self, keep: int, newest: int, *spared: int | None) -> None:
        """Keep the last so many up to `newest`, and those spared. Later ones are damaged, and were passed over."""
        older = [step for step in self.steps() if step <= newest][:-keep] if keep else []
        self.discard([step for step in older if step not in spared])

    def discard(self, steps: Iterable[int]) -> None:
        for folder in map(self.path, steps):
            if folder.is_symlink():
                continue
            if contents(folder) <= set(_FILES):
                doomed = folder.with_name(f".old-{folder.name}{PARTIAL}")
                folder.rename(doomed)  # so that a kill leaves no half of it under its name
                remove(doomed)
            else:
                log.debug(f"{folder} is kept, as it holds files that briskbert did not write.")

    def damage(self, step: int) -> str | None:
        """What is wrong with a checkpoint, if anything."""
        folder = self.path(step)
        try:
            content = json.loads((folder / _STATE).read_text("utf-8"))
            if content["format_version"] > FORMAT_VERSION:
                raise InputError(f"{folder}: written by a newer briskbert. Upgrade to open it.")
            if _state_checksum(content["state"]) != content["state_crc32c"]:
                return f"{_STATE} is damaged"
            files = {name: folder / (name if name in _FILES else Path(name).name) for name in content["crc32c"]}
            wrong = [name for name, stored in content["crc32c"].items() if checksum(files[name]) != stored]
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
