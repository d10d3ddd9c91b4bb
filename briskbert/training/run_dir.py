"""The run folder: which it is, whether it is ours to write in, and the lock on it."""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import date
from pathlib import Path

from filelock import FileLock, Timeout

from briskbert.base.errors import InputError
from briskbert.base.files import user_path
from briskbert.base.ownership import MARK, foreign_files, in_the_way, is_marked, json_object, mark, refuse_foreign
from briskbert.checkpoint.huggingface import MODEL_FILES
from briskbert.checkpoint.model_config import BRISKBERT_KEY
from briskbert.checkpoint.store import BEST, LATEST, Store
from briskbert.config.options import Options
from briskbert.report.history import METRICS, SCORED_ROWS, VALIDATION
from briskbert.training.held_out import HELD_OUT_FILE
from briskbert.training.mined import NEGATIVES_FILE

MISTAKES, SUSPECTS, WORST_QUERIES = "mistakes.csv", "suspects.csv", "worst_queries.csv"
FINISHED_FOLDS = "folds.safetensors"  # their outputs, until the run has ended
RESULT_FILES = ("predictions.json", "nbest_predictions.json", "null_odds.json")
_REPORTS = (
    *(*RESULT_FILES, MISTAKES, SUSPECTS, WORST_QUERIES, SCORED_ROWS, "summary.json", "trace.json"),
    *(FINISHED_FOLDS, HELD_OUT_FILE, NEGATIVES_FILE),
)
_MODEL_FILES = tuple(f"model/{name}" for name in (*MODEL_FILES, "README.md"))
# A run rewrites these as it goes, so they are known by what they hold, and not by a checksum.
_RUNNING_FILES = (METRICS, VALIDATION, LATEST, BEST, ".tensorboard", ".lock")


def _has_our_config(folder: Path) -> bool:
    """It may have been edited, as it is a preset."""
    return {"format_version", "steps_per_save", "pipeline_lr_scaling"} <= json_object(folder / "config.json").keys()


def _begins_as_ours(path: Path) -> bool:
    """Whether one of the running files holds what a run writes there."""
    if not path.is_file():
        return False
    with open(path, "rb") as stream:
        is_json = path.name in (METRICS, VALIDATION)
        start = stream.readline(2**26) if is_json else stream.read(400)
    try:
        if is_json:
            return list(json.loads(start))[:2] == ["step", "loss" if path.name == METRICS else "examples"]
        if path.name == ".tensorboard":  # It holds the run's name and the time of its start.
            return bool(date.fromisoformat(start.decode().rpartition("T")[0].rpartition(".")[2]))
        return not start if path.name == ".lock" else start.endswith(b"\n") and start[:-1].isdigit()
    except (ValueError, TypeError, RecursionError):  # A crash may have torn the first line, or left it empty.
        return is_json and not start.endswith(b"\n") and b'{"step": '.startswith(start[:9].rstrip(b"\0"))


def _is_a_run(folder: Path) -> bool:
    """By its mark. Release 0.1.0 left none, and `cp RUN/*` drops it."""
    unmarked = _has_our_config(folder) and _begins_as_ours(folder / "metrics.jsonl")
    return is_marked(folder) or unmarked or bool(Store(folder).steps())


def _listed_names(folder: Path) -> list[str]:
    graphs = [path.name for path in folder.glob("*.onnx") if re.fullmatch(r"graph|model(_[\d:]+)?", path.stem)]
    return [*_REPORTS, *_MODEL_FILES, *graphs]


def _unlisted_files_of_ours(folder: Path) -> list[str]:
    """In a run without a mark."""
    has_model = BRISKBERT_KEY in json_object(folder / "model/config.json")

    def is_ours(name: str) -> bool:
        if name == "model/README.md":
            return has_model and b" with briskbert " in (folder / name).read_bytes()
        return bool(json_object(folder / name)) if name in _REPORTS else has_model or name not in _MODEL_FILES

    return [name for name in _listed_names(folder) if (folder / name).is_file() and is_ours(name)]


def _foreign_file(folder: Path) -> Path | None:
    """One that the run would replace."""
    running = [folder / name for name in _RUNNING_FILES if os.path.lexists(folder / name)]
    if not _is_a_run(folder):
        names = ["config.json", "model", "checkpoints", MARK, *_listed_names(folder)]
        found = [folder / name for name in names if os.path.lexists(folder / name)]
        found += [path for path in running if not (path.name.startswith(".") and _begins_as_ours(path))]
    else:
        adopted = [] if is_marked(folder) else _unlisted_files_of_ours(folder)
        found = foreign_files(folder, [name for name in _listed_names(folder) if name not in adopted])
        found += [path for path in running if not _begins_as_ours(path)]
        found += [folder / name for name in ("model", "checkpoints") if (folder / name).is_file()]
        if os.path.lexists(folder / "config.json") and not _has_our_config(folder):
            found.append(folder / "config.json")
    return next(iter(found), None)


def chosen_folder(options: Options) -> Path | None:
    """The folder of --run-dir, unless it must be refused."""
    if not options.checkpoint.run_dir:
        return None
    folder, resumes = user_path(options.checkpoint.run_dir), options.checkpoint.resume
    contents = ("config.json", "metrics.jsonl", "checkpoints", "model", "model.onnx")
    if _is_a_run(folder) and any((folder / name).exists() for name in contents):
        finished = any((folder / name).exists() for name in ("model/model.safetensors", "model.onnx"))
        if finished and not Store(folder).steps():
            raise InputError(
                f"{folder}: it holds a finished model, and no checkpoint to resume from. "
                f"Choose another --run-dir, and add --init-from {folder} to train that model further."
            )
        if not resumes:
            advice = "Add --resume to continue it, or choose" if options.trains else "Choose"
            raise InputError(f"{folder}: it holds a run already. {advice} another --run-dir.")
    if foreign := _foreign_file(folder):
        raise in_the_way(foreign, "--run-dir")
    return folder


def claim_results_folder(folder: Path) -> None:
    """--squad-results-dir, which one run after another may write to."""
    candidates = next(iter(json_object(folder / "nbest_predictions.json").values()), None)
    from_first_release = isinstance(candidates, list) and all(isinstance(c, dict) and "start" in c for c in candidates)
    if from_first_release and not is_marked(folder):
        mark(folder, [name for name in RESULT_FILES if json_object(folder / name)])
    refuse_foreign(folder, RESULT_FILES, "--squad-results-dir")


def _stamped_folder(parent: Path) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    stamp, attempt = time.strftime("%y-%m-%d-%H-%M-%S"), 1
    while True:
        folder = parent / (stamp if attempt == 1 else f"{stamp}-{attempt}")
        with suppress(FileExistsError):  # Another run started in the same second.
            folder.mkdir()
            return folder
        attempt += 1


@contextmanager
def locked_folder(options: Options) -> Iterator[Path]:
    folder = chosen_folder(options)
    try:
        folder = folder or _stamped_folder(user_path(options.checkpoint.checkpoint_dir))
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock", blocking=False).acquire()
        if not is_marked(folder):
            mark(folder, _unlisted_files_of_ours(folder))
    except Timeout:
        raise InputError(
            f"{folder}: another run is using this folder. Wait for it, or choose another --run-dir."
        ) from None
    except OSError as error:
        place = folder or options.checkpoint.checkpoint_dir
        raise InputError(
            f"{place}: cannot write there ({error.strerror or error}). Choose another --run-dir."
        ) from None
    with lock:
        yield folder
