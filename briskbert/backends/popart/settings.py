"""PopART's session options and device, as plain data for the worker."""

from typing import Any

from briskbert.backends.popart.layout import Layout
from briskbert.base.files import user_path


def enum(member: str) -> dict[str, str]:
    return {"enum": member}


def device_request(layout: Layout) -> dict[str, Any]:
    own = layout.options.popart
    version = own.ipu_model_version or "ipu2"
    return {
        "kind": "offline" if own.compile_only else "model" if own.use_ipu_model else "ipu",
        "ipus": layout.ipus,
        "settings": {"numIPUs": layout.ipus, "ipuVersion": version, "tilesPerIPU": layout.chip[0]},
        "sync": "ReplicaAndLadder" if layout.placement.mode == "PHASED" else "Full",
    }


def patterns(layout: Layout) -> list[str]:
    """These let the lookup and the decoder share one table, and add only the looked-up rows to its gradient.

    The second cannot find its way past ADAM's L2 term or an off-chip table, and the first alone would cut a gradient.
    """
    loses_its_way = layout.placement.mode == "PHASED" or (layout.training and layout.options.optim.optimizer == "ADAM")
    return ["TiedGather", "TiedGatherAccumulate"] if layout.config.predicts_words and not loses_its_way else []


def session_options(layout: Layout, constants_digest: str) -> dict[str, Any]:
    """By the dotted path of each field of SessionOptions."""
    options, own, mode = layout.options, layout.options.popart, layout.placement.mode
    cached = bool(own.engine_cache) and not own.gc_profile
    rounds_at_random = layout.half if own.stochastic_rounding is None else own.stochastic_rounding
    settings: dict[str, Any] = {
        "virtualGraphMode": enum("VirtualGraphMode.ExecutionPhases" if mode == "PHASED" else "VirtualGraphMode.Manual"),
        "enablePipelining": mode == "PIPELINE",
        "enableGradientAccumulation": layout.accumulation > 1,
        "accumulationFactor": layout.accumulation,
        "enableReplicatedGraphs": options.run.replication_factor > 1,
        "replicatedGraphCount": options.run.replication_factor,
        "disableGradAccumulationTensorStreams": True,
        "enableFloatingPointChecks": own.floating_point_exceptions,
        "enableStochasticRounding": layout.training and rounds_at_random,
        "enableStableNorm": True,
        "partialsTypeMatMuls": "half" if own.enable_half_partials else "float",
        "enablePrefetchDatastreams": not options.run.low_latency_inference,
        "enableOutlining": not own.no_outlining,
        "outlineThreshold": -1e9
        if mode == "PHASED"
        else 10.0,  # phases must share all their code; else only costly ops
        "enableFullyConnectedPass": not own.disable_fully_connected_pass,
        "groupHostSync": own.group_host_syncs,
        "instrumentWithHardwareCycleCounter": own.report_hw_cycle_count,
        "enableEngineCaching": cached,
        "engineOptions": _engine_options(layout),
    }
    if cached:  # PopART's key leaves out the values of constants, such as frozen weights
        settings["cachePath"] = str(user_path(own.engine_cache or "") / constants_digest)
    if layout.training and mode == "PIPELINE" and (options.optim.max_grad_norm or options.optim.clip_value):
        # The default, which updates one IPU after another, cannot wait for a norm.
        settings["accumulateOuterFragmentSettings.schedule"] = enum(
            "AccumulateOuterFragmentSchedule.OverlapMemoryOptimized"
        )
    if not layout.training:  # a cached program with its weights compiled in would ignore the checkpoint
        settings["constantWeights"] = not (own.variable_weights_inference or cached or mode == "PHASED")
    elif mode != "DEFAULT" or options.parallel.recompute:
        settings["autoRecomputation"] = enum(
            "RecomputationType.Pipeline" if mode == "PIPELINE" else "RecomputationType.Standard"
        )
    if options.data.synthetic_data:
        zeros = own.synthetic_data_initializer == "zeros"
        settings["syntheticDataMode"] = enum("SyntheticDataMode.Zeros" if zeros else "SyntheticDataMode.RandomNormal")
    return settings | _locations(layout) | (_phases(layout) if mode == "PHASED" else {})


def _phases(layout: Layout) -> dict[str, Any]:
    own, placement = layout.options.placement, layout.placement
    last = placement.decoder if layout.config.predicts_words else placement.head
    return {
        "executionPhaseSettings.phases": last.stage + 1,
        "executionPhaseSettings.stages": 2,
        "batchSerializationSettings.factor": own.batch_serialize or 1,
        "numIOTiles": own.num_io_tiles or 0,
        "explicitRecomputation": True,  # which aliasZeroCopy needs, in inference too
        "aliasZeroCopy": True,
        "enableOutliningCopyCostPruning": False,
        "activationTensorLocationSettings.location.storage": enum("TensorStorage.OffChip"),
    }


def _locations(layout: Layout) -> dict[str, Any]:
    own, phased = layout.options.placement, layout.placement.mode == "PHASED"
    fields = {"storage": "TensorStorage.OffChip"} if phased or own.optimizer_state_offchip else {}
    if layout.options.parallel.replicated_weight_sharding:
        fields["replicatedTensorSharding"] = "ReplicatedTensorSharding.On"
    if phased and own.num_io_tiles:
        fields |= {"loadTileSet": "TileSet.IO", "storageTileSet": "TileSet.IO"}
    tensors = ("optimizerState", "weight", "accumulator") if phased else ("optimizerState",)
    return {
        f"{kind}TensorLocationSettings.location.{field}": enum(member)
        for kind in tensors
        for field, member in fields.items()
    }


def _engine_options(layout: Layout) -> dict[str, str]:
    own = layout.options.popart
    chosen = {
        "opt.maxCopyMergeSize": own.max_copy_merge_size >= 0 and str(own.max_copy_merge_size),
        "opt.internalExchangeOptimisationTarget": own.internal_exchange_optimisation_target,
        "target.syncReplicasIndependently": layout.placement.mode == "PHASED" and "false",
        "autoReport.outputGraphProfile": (own.graph_report or own.execution_report or own.gc_profile) and "true",
        "autoReport.outputExecutionProfile": (own.execution_report or own.gc_profile) and "true",
        "autoReport.directory": own.execution_report or own.graph_report or (own.gc_profile and "gc_profile"),
    }
    return {key: value for key, value in chosen.items() if isinstance(value, str) and value}
