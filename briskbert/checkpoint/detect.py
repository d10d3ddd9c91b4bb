"""Opening whatever `--init-from` names."""

from collections.abc import Callable, Sequence
from pathlib import Path

from briskbert.base.errors import InputError, did_you_mean
from briskbert.base.files import stamped_folders, user_path
from briskbert.base.hub import ModelFiles, is_hub_name
from briskbert.base.text import read_head, read_text
from briskbert.checkpoint import huggingface, nvidia, popart_onnx, tensorflow
from briskbert.checkpoint.checkpoint import Checkpoint
from briskbert.checkpoint.store import BEST, Store
from briskbert.data.readers.popart_rows import looks_like_rows
from briskbert.model.weights import Weights


def _hugging_face(path: Path) -> Checkpoint | None:
    if path.is_dir():
        return huggingface.read(ModelFiles(path)) if ModelFiles(path).first(*huggingface.WEIGHT_FILES) else None
    if path.suffix == ".safetensors" or path.name in huggingface.WEIGHT_FILES:
        return huggingface.read(ModelFiles(path.parent), path)
    return None


def _our_run(path: Path) -> Checkpoint | None:
    """A run's final model, else its newest whole checkpoint; RUN/best; or the last run of a --checkpoint-dir."""
    if path.name == "best" and (path.parent / BEST).is_file() and (path.parent / "checkpoints").is_dir():
        best = read_text(path.parent / BEST).strip()
        return _hugging_face(Store(path.parent).path(int(best))) if best.isdecimal() else None
    if not path.is_dir():
        return None
    if (path / "model").is_dir():
        return _hugging_face(path / "model")
    if (step := Store(path).newest_whole()) is not None:
        return _hugging_face(Store(path).path(step))
    return next(filter(None, map(_read, stamped_folders(path))), None)


# Each gives None for a path that is not in its format.
FORMATS: list[Callable[[Path], Checkpoint | None]] = [
    _our_run,
    _hugging_face,
    tensorflow.read,
    popart_onnx.read,
    nvidia.read,
]


def _read(path: Path) -> Checkpoint | None:
    return next(filter(None, (read(path) for read in FORMATS)), None)


def open_if_checkpoint(path: Path, remove: Sequence[str] = (), remap: Sequence[str] = ()) -> Checkpoint | None:
    """None for data, which may share the suffixes .bin and .index."""
    if path.is_file() and (path.with_suffix(".tfrecord").exists() or looks_like_rows(read_head(path))):
        return None
    checkpoint = _read(path)
    return checkpoint and _translated(checkpoint, remove, remap)


def open_checkpoint(name: str, remove: Sequence[str] = (), remap: Sequence[str] = ()) -> Checkpoint:
    path = user_path(name)
    checkpoint = _read(path)
    if checkpoint is None and path.exists():
        raise InputError(
            f"{name}: holds no checkpoint that briskbert knows. Give a run folder, a Hugging Face folder, "
            "a TensorFlow checkpoint, or an .onnx or .pt file."
        )
    if checkpoint is None and not is_hub_name(name):
        neighbours = [child.name for child in path.parent.iterdir()] if path.parent.is_dir() else []
        raise InputError(f"{name}: no such checkpoint. Check the path.{did_you_mean(path.name, neighbours)}")
    return _translated(checkpoint or huggingface.read(ModelFiles(name)), remove, remap)


def _translated(checkpoint: Checkpoint, remove: Sequence[str], remap: Sequence[str]) -> Checkpoint:
    checkpoint.weights = _renamed(checkpoint, remove, remap)
    return checkpoint.translated()


def _renamed(checkpoint: Checkpoint, remove: Sequence[str], remap: Sequence[str]) -> Weights:
    tensors = checkpoint.weights

    def starting_with(prefix: str, flag: str) -> list[str]:
        names = [name for name in tensors if name.startswith(prefix)]
        if not names:
            example = next(iter(tensors), "nothing")
            raise InputError(
                f"{flag} {prefix}: no tensor of {checkpoint.source} starts so. Their names look like {example}."
            )
        return names

    for prefix in remove:
        removed = starting_with(prefix, "--remove-prefix")
        if len(removed) == len(tensors):
            raise InputError(
                f"--remove-prefix {prefix} would drop every tensor. To strip it, use --remap-prefix {prefix}="
            )
        checkpoint.left += removed
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(prefix)}
    for entry in remap:
        old, new = entry.split("=" if "=" in entry else ":", 1)
        moved = {new + name.removeprefix(old): tensors.pop(name) for name in starting_with(old, "--remap-prefix")}
        if clash := moved.keys() & tensors.keys():
            raise InputError(f"--remap-prefix {entry}: {min(clash)} exists already. Drop it with --remove-prefix.")
        tensors |= moved
    return tensors
