"""How 2020's placement on IPUs changes training. Its presets' rates assume this, on any back end."""

import dataclasses

from briskbert.backends.popart.placement import Placement
from briskbert.config.options import Options
from briskbert.optim.rules.rule import TensorSettings
from briskbert.spec.heads import SPAN
from briskbert.spec.model import ModelSpec
from briskbert.spec.tensors import POSITION_TABLE, WORD_TABLE, TensorSpec


def tables_on_host(options: Options) -> tuple[str, ...]:
    """Those do not train."""
    return {"NONE": (), "WORD": (WORD_TABLE,)}.get(options.placement.host_embedding, (WORD_TABLE, POSITION_TABLE))


def scaled_by_stage(trained: dict[str, TensorSettings], options: Options, spec: ModelSpec) -> dict[str, TensorSettings]:
    """Its answer to the stale gradients of a pipeline's early stages."""
    if options.placement.execution_mode != "PIPELINE":
        return trained
    scaling, placement = options.pipeline_scaling, Placement.of(options.placement, spec, training=True)
    last = max(map(placement.stage_of, spec.tensors.values()))

    def scaled(tensor: TensorSpec, settings: TensorSettings) -> TensorSettings:
        def share(offset: float, enabled: bool) -> float:
            return offset + (1 - offset) * placement.stage_of(tensor) / last if enabled else 1.0

        rate_scale = settings.rate_scale
        if tensor.name == WORD_TABLE and spec.predicts_words:
            rate_scale *= scaling.projection_lr_scale
        elif spec.head is SPAN and not tensor.in_encoder:
            rate_scale *= scaling.squad_lr_scale
        offset, enabled = scaling.pipeline_momentum_scaling_offset, scaling.pipeline_momentum_scaling
        dampening_offset = scaling.pipeline_dampening_scaling_offset or offset
        return dataclasses.replace(
            settings,
            rate_scale=rate_scale * share(scaling.pipeline_lr_scaling_offset, scaling.pipeline_lr_scaling),
            momentum=1 - (1 - settings.momentum) * share(offset, enabled),
            dampening=1 - (1 - settings.dampening) * share(dampening_offset, enabled),
        )

    return {name: scaled(spec.tensors[name], settings) for name, settings in trained.items()}
