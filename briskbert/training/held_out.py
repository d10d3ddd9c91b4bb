"""The rows that earlier runs held out, which a resumed run, a student and a later scoring keep to."""

import logging
from collections.abc import Collection
from pathlib import Path

from briskbert.base.files import user_path
from briskbert.base.ownership import json_object, write_owned_json
from briskbert.checkpoint.checkpoint import Checkpoint
from briskbert.checkpoint.model_config import BRISKBERT_KEY, HELD_OUT
from briskbert.config.catalog import Values, typed_values
from briskbert.config.options import Options
from briskbert.data.held_out import HeldOut
from briskbert.tasks.task import Task

log = logging.getLogger(__name__)

# Runs of release 0.1.0 lack it. It is not in the model, as a fingerprint lets anyone confirm a guess at a text.
HELD_OUT_FILE = "held_out.json"
_LEARNED = "learned"


def write_held_out(folder: Path, held_out: HeldOut, learned: Collection[int]) -> None:
    """`learned` are the fingerprints of a table's rows that the model will have trained on, in any run."""
    lists = {"fingerprints": held_out.fingerprints} | ({_LEARNED: learned} if learned else {})
    listed = {key: [f"{fingerprint:016x}" for fingerprint in sorted(each)] for key, each in lists.items()}
    write_owned_json(folder, HELD_OUT_FILE, {"format_version": 1} | listed)


def _run_file(model: str, name: str) -> Values:
    """A file of the run folder that this model is, or is a part of."""
    path = user_path(model)
    folders = [path, path.parent, *([path.parent.parent] if path.parent.name == "checkpoints" else [])]
    run = next((folder for folder in folders if (folder / "metrics.jsonl").is_file()), None)
    is_its_own = path == run or path.name in ("model", "model.onnx", "best") or path.parent.name == "checkpoints"
    return json_object(run / name) if run and is_its_own else {}


def _fingerprints(model: str, key: str = "fingerprints") -> frozenset[int]:
    try:
        return frozenset(int(entry, 16) for entry in _run_file(model, HELD_OUT_FILE).get(key, ()))
    except (TypeError, ValueError):
        log.warning(f"{model}: its run's {HELD_OUT_FILE} is damaged, and is not used.")
        return frozenset()


def learned_by(model: str) -> frozenset[int]:
    """The rows of tables that it has trained on, if its run folder says."""
    return _fingerprints(model, _LEARNED)


def _digest(stored: Values) -> str | None:
    digest: str | None = stored.get(HELD_OUT, "" if "split_seed" in stored else None)
    return digest


def teachers_share(options: Options, teacher: str, stored: Values) -> Values:
    """A student holds out what its teacher did. Older models do not store the share, but their runs do."""
    if _digest(stored) is None or not options.data.input_files:
        return {}
    share = stored.get("validation_split") or _run_file(teacher, "config.json").get("validation_split", 0)
    return typed_values({"validation_split": share}, teacher)


def held_out_by_teacher(options: Options, teacher: str, stored: Values) -> HeldOut:
    waived = "validation_split" in options.flagged and not options.fine_tuning.validation_split
    return HeldOut() if waived else HeldOut(_fingerprints(teacher), _digest(stored))


def split_of_run(saved: Path) -> Values:
    """For `held_out_before`, in a form that can be sent to the machines that do not see the run folder."""
    stored = json_object(saved / "config.json").get(BRISKBERT_KEY, {}).get("options", {})
    has_file = (saved.parents[1] / HELD_OUT_FILE).is_file()
    return {HELD_OUT: stored.get(HELD_OUT, "")} | (
        {HELD_OUT_FILE: sorted(_fingerprints(str(saved)))} if has_file else {}
    )


def held_out_before(options: Options, checkpoint: Checkpoint | None, resumed: Values | None) -> HeldOut:
    """By the run that goes on, or by the one whose model is scored or trained further."""
    if resumed is not None:
        return HeldOut(frozenset(resumed.get(HELD_OUT_FILE, ())), resumed.get(HELD_OUT, ""), is_binding=True)
    if checkpoint is None:
        return HeldOut()
    stored, tuning = checkpoint.stored_options, options.fine_tuning
    splits = tuning.validation_split and not options.for_validation().data.validation_files
    if not splits or stored.get("split_seed") != (options.run.seed if tuning.split_seed is None else tuning.split_seed):
        return HeldOut()
    return HeldOut(_fingerprints(checkpoint.source), _digest(stored), is_binding=not options.trains)


def check_scored_rows(options: Options, task: Task, checkpoint: Checkpoint) -> None:
    now, before = task.stored_options().get(HELD_OUT), checkpoint.stored_options.get(HELD_OUT)
    if now and before and now != before:
        log.warning(
            f"These are not the rows that {checkpoint.source} held out, so it may have trained on some of them. "
            "Give the same files, --validation-split and --max-examples as in its training."
        )
    elif now and not before and not task.settings.held_out.fingerprints <= _fingerprints(checkpoint.source):
        log.warning(f"{checkpoint.source} has no record of held-out rows, so it may have trained on these.")
    elif before and not now and not options.for_validation().data.validation_files:
        log.info(
            "Every row is scored. For the rows that training held out of its own files, add its --validation-split."
        )
