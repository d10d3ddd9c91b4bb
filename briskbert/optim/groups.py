"""Which tensors train, and with what share of the rate, decay and momentum."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from briskbert.base.errors import InputError, did_you_mean
from briskbert.config.bert_config import BertConfig
from briskbert.config.options import Options
from briskbert.config.placement import Placement
from briskbert.model.weights import POSITION_TABLE, WORD_TABLE, in_encoder, is_int8_scale, layer_of, weight_shapes


@dataclass(frozen=True)
class TensorSettings:
    rate_scale: float
    weight_decay: float
    max_weight_norm: float  # LAMB's; 0 leaves the trust ratio at 1
    momentum: float  # SGD's
    dampening: float


def tensor_settings(
    options: Options, config: BertConfig, aliases: Callable[[str], Sequence[str]]
) -> dict[str, TensorSettings]:
    """The settings of each tensor that trains. `aliases` gives the other names by which `--freeze` may call one."""
    optim, tuning = options.optim, options.fine_tuning
    shapes = weight_shapes(config)
    frozen = {name for pattern in tuning.freeze for name in _matching(pattern, list(shapes), aliases)}
    if not config.update_embedding_dict and not config.predicts_words:
        frozen.add(WORD_TABLE)
    frozen |= set(
        {"NONE": (), "WORD": (WORD_TABLE,)}.get(options.placement.host_embedding, (WORD_TABLE, POSITION_TABLE))
    )
    if optim.fq_tune_only and config.quantization_aware:
        frozen |= {name for name in shapes if not is_int8_scale(name)}
    if len(frozen) == len(shapes):
        raise InputError("--freeze leaves nothing to train. Leave the head out of it.")

    def settings(name: str, is_matrix: bool) -> TensorSettings:
        layer = layer_of(name)
        depth = config.num_layers - layer if layer is not None else config.num_layers + 1
        rate_scale = tuning.layerwise_lr_decay**depth if in_encoder(name) else tuning.head_lr_scale
        return TensorSettings(
            rate_scale=_scales_share(options) if is_int8_scale(name) else rate_scale,
            weight_decay=optim.weight_decay if is_matrix else 0.0,
            # As in Google's LAMB, biases and norms skip the trust ratio: a bias that starts at 0 could hardly grow.
            max_weight_norm=optim.max_weight_norm if is_matrix and optim.optimizer == "LAMB" else 0.0,
            momentum=optim.momentum,
            dampening=optim.dampening or optim.momentum,
        )

    trained = {name: settings(name, len(shape) > 1) for name, shape in shapes.items() if name not in frozen}
    return _scaled_by_stage(trained, options, config) if options.placement.execution_mode == "PIPELINE" else trained


def _scaled_by_stage(
    trained: dict[str, TensorSettings], options: Options, config: BertConfig
) -> dict[str, TensorSettings]:
    """2020's answer to the stale gradients of early stages. Its presets' rates assume it, on any back end."""
    scaling, placement = options.pipeline_scaling, Placement.of(options.placement, config, training=True)
    last = max(map(placement.stage_of, weight_shapes(config)))

    def scaled(name: str, settings: TensorSettings) -> TensorSettings:
        def share(offset: float, enabled: bool) -> float:
            return offset + (1 - offset) * placement.stage_of(name) / last if enabled else 1.0

        tied, span = name == WORD_TABLE and config.predicts_words, name.startswith("span.")
        part = scaling.projection_lr_scale if tied else scaling.squad_lr_scale if span else 1.0
        offset, enabled = scaling.pipeline_momentum_scaling_offset, scaling.pipeline_momentum_scaling
        return dataclasses.replace(
            settings,
            rate_scale=settings.rate_scale
            * part
            * share(scaling.pipeline_lr_scaling_offset, scaling.pipeline_lr_scaling),
            momentum=1 - (1 - settings.momentum) * share(offset, enabled),
            dampening=1
            - (1 - settings.dampening) * share(scaling.pipeline_dampening_scaling_offset or offset, enabled),
        )

    return {name: scaled(name, settings) for name, settings in trained.items()}


def _scales_share(options: Options) -> float:
    """The int8 scales follow the weights' schedule, with their own peak."""
    optim = options.optim
    peak = max((optim.lr_schedule_by_step or optim.lr_schedule_by_epoch or {0: optim.learning_rate}).values())
    if not peak:
        raise InputError(
            "--lr-fq follows the learning rate's schedule, which is 0. To hold the weights, use --fq-tune-only."
        )
    return optim.lr_fq / peak


def _matching(pattern: str, names: list[str], aliases: Callable[[str], Sequence[str]]) -> list[str]:
    """A pattern is part of a name, where `*` stands for anything. `layer.1` does not match `layer.10`."""
    no_more_digits = r"(?!\d)" if pattern[-1:].isdigit() else ""
    expression = re.compile(".*".join(map(re.escape, pattern.split("*"))) + no_more_digits, re.IGNORECASE)
    matched = []
    for name in names:
        weight_name = (
            f"{name.rpartition('.')[0]}.weight" if is_int8_scale(name) else name
        )  # scales go with their weight
        hits = [expression.search(alias) is not None for alias in aliases(weight_name)]
        if expression.search(name) or (hits and all(hits)):
            matched.append(name)
        elif any(hits):
            raise InputError(f"--freeze {pattern}: query, key and value are one tensor here. Freeze all three as qkv.")
    if not matched:
        parts = {part for name in names for part in name.split(".")}
        advice = (
            did_you_mean(pattern, parts) or " Names look like embeddings.word, layers.0.qkv.weight and pooler.bias."
        )
        raise InputError(f"--freeze {pattern}: no tensor has such a name.{advice}")
    return matched
