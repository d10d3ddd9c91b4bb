"""Flags over preset over defaults."""

from typing import Any

from briskbert.config.catalog import Values, typed_values
from briskbert.config.checks import check_options
from briskbert.config.defaults import LOW_LATENCY, default_values
from briskbert.config.options import Options, with_execution_mode
from briskbert.config.presets import load_preset

# Setting one of a group drops the others from the layers below.
_RIVALS = (
    ("epochs", "training_steps"),
    ("init_from", "tf_checkpoint", "onnx_checkpoint"),
    ("lr_schedule", "lr_schedule_by_step", "lr_schedule_by_epoch"),
    ("ls_schedule_by_step", "ls_schedule_by_epoch"),
    ("input_files", "generated_data", "synthetic_data"),
)


def _lay_over(below: Values, above: Values) -> Values:
    above = with_execution_mode(above, below.get("execution_mode", "DEFAULT"))
    dropped = {key for group in _RIVALS if any(above.get(rival) for rival in group) for key in group}
    return {key: value for key, value in below.items() if key not in dropped} | above


def _merge(layers: list[Values]) -> Values:
    merged: Values = {}
    for layer in layers:
        merged = _lay_over(merged, layer)
    return merged


def resolve_options(flags: Values, preset: str | None = None) -> Options:
    """The options of a run, from typed flags and the name of a preset."""
    layers = [*(load_preset(preset) if preset else []), flags]
    given = _merge(layers)
    if not any(given.get(key) for key in ("input_files", "unlabelled_files", "generated_data", "synthetic_data")):
        # A layer's shortening for the sample data yields to the layers above it.
        given = _merge([part for layer in layers for part in (layer, layer.get("sample_config") or {})])
    defaults = default_values(given.get("defaults", "current"), given.get("task", "PRETRAINING"))
    if given.get("low_latency_inference"):
        defaults |= LOW_LATENCY if given.get("defaults") != "2020" else {}
        given["inference"] = True
    options = Options.of(defaults | given, frozenset(given), frozenset(flags))
    check_options(options)
    return options


def make_options(config: str | None = None, **values: Any) -> Options:
    """Options for a Python caller: `make_options("pretrain_tiny", training_steps=10)`."""
    return resolve_options(typed_values(values, "options"), config)
