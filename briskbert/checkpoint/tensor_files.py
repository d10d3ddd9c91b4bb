"""Files of tensors, with our messages."""

from pathlib import Path

import safetensors
import safetensors.torch

from briskbert.base.errors import InputError, first_line
from briskbert.checkpoint.torch_files import load_torch_file, state_dict_in
from briskbert.model.weights import Weights


def load_safetensors(path: Path) -> Weights:
    try:
        return safetensors.torch.load_file(path)
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(f"{path}: damaged or cut short ({first_line(error)}). Copy or download it again.") from None


def save_safetensors(tensors: Weights, path: Path) -> None:
    try:
        safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:  # how the library reports a full disk
        raise OSError(f"{path}: {first_line(error)}") from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # the library's temporary file is private to its owner


def load_tensors(path: Path) -> Weights:
    return load_safetensors(path) if path.suffix == ".safetensors" else state_dict_in(load_torch_file(path), path)
