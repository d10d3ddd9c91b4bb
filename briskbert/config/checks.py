"""Checks across options, and notices about those that have no effect."""

import logging
from collections.abc import Collection

from briskbert.base.errors import InputError
from briskbert.config.catalog import OPTIONS
from briskbert.config.declare import Scope, flag
from briskbert.config.defaults import default_values
from briskbert.config.options import Options

log = logging.getLogger(__name__)

_EXCLUSIVE = (
    ("init_from", "tf_checkpoint", "onnx_checkpoint"),
    ("lr_schedule_by_step", "lr_schedule_by_epoch"),
    ("ls_schedule_by_step", "ls_schedule_by_epoch"),
    ("generated_data", "synthetic_data"),
    ("label_column", "label_columns"),
    ("target_accuracy", "answer_threshold"),
)


def check_options(options: Options) -> None:
    """Refuse what cannot work, whatever the checkpoint and the data turn out to hold."""
    for group in _EXCLUSIVE:
        chosen = [flag(key) for key in group if options[key]]
        if len(chosen) > 1:
            raise InputError(f"{' and '.join(chosen)} exclude each other. Keep one.")
    for key in ("ls_schedule_by_step", "ls_schedule_by_epoch"):
        if 0 in (options[key] or {}).values():
            raise InputError(f"{flag(key)}: a loss scale must be above 0.")
    length, masked = options.data.sequence_length, options.pretraining.mask_tokens
    if options.run.task == "PRETRAINING" and masked and masked >= length:
        raise InputError(f"--mask-tokens {masked} must be below --sequence-length {length}. Try {length // 6 or 1}.")
    if options.hardware.dtype == "INT8":
        _check_int8(options)
    _check_distillation(options)
    if options.placement.squeeze_model:
        raise InputError("--squeeze-model was withdrawn. Use --encoder-start-ipu 0 or 1.")
    if options.data.mpi_rank >= options.data.mpi_size:
        raise InputError(f"--mpi-rank {options.data.mpi_rank} must be below --mpi-size {options.data.mpi_size}.")
    if options.fine_tuning.prompt is not None and options.fine_tuning.prompt_name:
        raise InputError("--prompt and --prompt-name exclude each other. Keep one.")
    if len(options.fine_tuning.text_columns) > 2 and options.run.task not in ("EMBEDDING", "RERANKING"):
        raise InputError("--text-columns takes one column, or two for a pair. Join the others in the file.")
    if options.run.task == "RERANKING" and options.trains and options.hardware.backend == "popart":
        raise InputError("--task reranking trains on CPUs and GPUs alone. Use --backend pytorch.")
    if options.checkpoint.resume and not options.checkpoint.run_dir:
        raise InputError("--resume needs to know the run. Add --run-dir FOLDER.")
    for entry in options.checkpoint.remap_prefix:
        if "=" not in entry:
            raise InputError(f"--remap-prefix {entry}: write it as OLD=NEW, or as OLD= to strip the prefix.")


def scopes_of(options: Options) -> set[Scope]:
    """The scopes that follow from the options alone."""
    pipelined, scaling = options.placement.execution_mode == "PIPELINE" and options.trains, options.pipeline_scaling
    holds = {
        Scope.PIPELINE: pipelined,
        Scope.PLACEMENT: pipelined and (scaling.pipeline_lr_scaling or scaling.pipeline_momentum_scaling),
        Scope.WSD: options.optim.lr_schedule == "wsd",
        Scope.SGD: options.optim.optimizer == "SGD",
        Scope.ADAM: options.optim.optimizer != "SGD",
        Scope.LAMB: options.optim.optimizer == "LAMB",
        Scope.LRELU: options.model.activation_type == "LRelu",
        Scope.QUANTIZATION: options.model.quantization_aware and options.trains,
        Scope.INFERENCE: not options.trains,
        Scope.TRAINING: options.trains,
        Scope.WANDB: options.report.wandb,
        Scope.WANDB_TRAINING: options.report.wandb and options.trains,
    }
    return {scope for scope, active in holds.items() if active}


def note_idle(keys: Collection[str], active: Collection[Scope] = ()) -> None:
    """Warns of those keys whose scope is not active."""
    for scope in Scope:
        if scope not in active and (idle := [flag(key) for key in keys if OPTIONS[key].scope is scope]):
            log.warning(f"No effect here: {', '.join(idle)} (for {scope.value}).")


def note_idle_options(options: Options, scopes: Collection[Scope]) -> None:
    """Name, once, each option that was set but changes nothing in a run that has these scopes."""
    defaults = default_values(options.run.defaults, options.run.task)
    changed = [key for key in OPTIONS if key in options.given and options[key] != defaults[key]]
    if options.placement.execution_mode == "PHASED" and options.trains:  # every back end recomputes
        changed = [key for key in changed if key != "execution_mode"]
    if Scope.PAIRS in scopes:  # a table of pairs may have classes too
        changed = [key for key in changed if key not in ("label_names", "positive_label")]
    note_idle(changed, {*scopes, *scopes_of(options)})
    table = options.optim.lr_schedule_by_step or options.optim.lr_schedule_by_epoch
    if table and options.trains:
        replaced = ["lr_schedule", "lr_warmup", "lr_decay"]
        if table.get(0) not in (None, options["learning_rate"]):
            replaced.append("learning_rate")
        idle = [flag(key) for key in replaced if key in changed]
        if idle:
            log.warning(f"No effect here: {', '.join(idle)} (the schedule by step or epoch sets the rate).")


def _check_int8(options: Options) -> None:
    backend = options.hardware.backend
    if not options.trains and backend not in ("auto", "engine"):
        raise InputError("--dtype INT8 runs on the engine alone. Leave out --backend.")
    if options.trains and (backend == "popart" or options.hardware.device == "cuda"):
        raise InputError("--dtype INT8 trains on CPUs alone. Leave it out for a GPU or an IPU, or use --device cpu.")


def _check_distillation(options: Options) -> None:
    asked = options.distillation
    if asked.teacher_weight > 1:
        raise InputError(f"--teacher-weight {asked.teacher_weight:g} is a share. Give one above 0, and at most 1.")
    if options.trains and asked.unlabelled_files and not asked.teacher:
        raise InputError("--unlabelled-files needs a --teacher to label them. To pretrain on them, use --input-files.")
    if options.distils and options.random_data:
        raise InputError("A teacher has nothing to say about random rows. Give --input-files or --unlabelled-files.")
    if options.distils and (options.hardware.backend == "popart" or options.popart.compile_only):
        raise InputError("--teacher trains on CPUs and GPUs alone. Use --backend pytorch.")
