"""What a run of the original BERT leaves for 2020's scripts: ONNX files with fixed shapes, and TensorBoard's tags."""

import logging
from pathlib import Path

from briskbert.backends.popart.fixed_graph import fixed_graph
from briskbert.base.errors import InputError
from briskbert.base.ownership import owned
from briskbert.checkpoint import onnx_file
from briskbert.checkpoint.legacy.popart_names import popart_name
from briskbert.checkpoint.loaded import LoadedModel
from briskbert.config.options import Options
from briskbert.spec.model import ModelSpec

log = logging.getLogger(__name__)


def write_onnx(path: Path, model: LoadedModel, options: Options) -> None:
    if not model.spec.is_original:
        log.info(f"{path.name} is written for 2020's models alone. `convert` writes ONNX for any model.")
        return
    graph = fixed_graph(model.spec, model.weights, 1, options.data.sequence_length, options.mask_tokens)
    try:
        with owned(path.parent, path.name) as scratch:
            onnx_file.write(scratch, graph, model)
    except InputError as refusal:  # it is too large for ONNX, or a file of the user's has appeared there
        log.warning(f"{path} is not written: {refusal}")


def periodic_onnx_names(options: Options, step: int, steps_per_epoch: int) -> list[str]:
    """The files that are due once so many steps are done."""
    saving, names = options.checkpoint, []
    if saving.steps_per_save > 0 and step % saving.steps_per_save == 0:
        names.append(f"model_{(step - 1) // steps_per_epoch}:{step}.onnx")
    if saving.epochs_per_save > 0 and step % (saving.epochs_per_save * steps_per_epoch) == 0:
        names.append(f"model_{step // steps_per_epoch}.onnx")
    return names


def tensor_tags(spec: ModelSpec) -> dict[str, str]:
    return {name: popart_name(name) if spec.is_original else name for name in spec.tensors}
