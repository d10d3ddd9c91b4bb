"""The resolved options of a run."""

from dataclasses import dataclass
from typing import Any

from briskbert.base.errors import InputError
from briskbert.config import ipu, sections
from briskbert.config.catalog import OPTIONS, SECTIONS, Values

_USUAL_SHARE_OF_SLOTS = 0.96  # Google masks 15% of 128 tokens, which fills so much of its 20 slots


@dataclass(frozen=True)
class Options:
    run: sections.RunOptions
    model: sections.ModelOptions
    data: sections.DataOptions
    pretraining: sections.PretrainingOptions
    fine_tuning: sections.FineTuningOptions
    distillation: sections.DistillationOptions
    optim: sections.OptimizerOptions
    validation: sections.ValidationOptions
    checkpoint: sections.CheckpointOptions
    hardware: sections.DeviceOptions
    parallel: sections.ParallelOptions
    report: sections.ReportOptions
    placement: ipu.PlacementOptions
    pipeline_scaling: ipu.PipelineScalingOptions
    popart: ipu.PopartOptions
    given: frozenset[str] = frozenset()  # the keys that a flag or a preset set
    flagged: frozenset[str] = frozenset()  # those that a flag set

    @classmethod
    def of(cls, values: Values, given: frozenset[str], flagged: frozenset[str]) -> "Options":
        """From typed values; a key left out takes its declared default."""
        parts = {
            name: section(**{key: value for key, value in values.items() if OPTIONS[key].section == name})
            for name, section in SECTIONS.items()
        }
        return cls(**parts, given=given, flagged=flagged)

    def __getitem__(self, key: str) -> Any:
        return getattr(getattr(self, OPTIONS[key].section), key)

    def values(self) -> Values:
        """Every option by its key: a valid preset."""
        return {key: self[key] for key in OPTIONS}

    def replace(self, **changes: Any) -> "Options":
        return Options.of(self.values() | changes, self.given, self.flagged)

    def with_defaults(self, values: Values) -> "Options":
        """These values for the options that the user left out."""
        return self.replace(**{key: value for key, value in values.items() if key not in self.given})

    def as_if_flagged(self, **changes: Any) -> "Options":
        return Options.of(self.values() | changes, self.given | set(changes), self.flagged | set(changes))

    @property
    def trains(self) -> bool:
        return not (self.run.inference or self.run.no_training)

    @property
    def distils(self) -> bool:
        return self.trains and bool(self.distillation.teacher)

    @property
    def random_data(self) -> bool:
        return self.data.generated_data or self.data.synthetic_data

    @property
    def update_size(self) -> int:
        """Examples in an update, or in one forward pass of inference, where nothing accumulates."""
        accumulation = self.run.gradient_accumulation_factor if self.trains else 1
        return self.run.batch_size * accumulation * self.run.replication_factor

    @property
    def mask_tokens(self) -> int:
        """The most in a sequence."""
        expected = self.data.sequence_length * self.pretraining.mlm_prob
        return self.pretraining.mask_tokens or max(1, round(expected / _USUAL_SHARE_OF_SLOTS))

    @property
    def scoring(self) -> "Options":
        """The options of the forward passes of this run, whether it trains or not."""
        return self if self.run.inference else self.for_validation()

    def for_validation(self) -> "Options":
        """The options of the forward passes that score the model."""
        changes = dict(self.validation.validation_config or {})
        changes = with_execution_mode(changes, self.placement.execution_mode)
        if "input_files" in changes:
            changes.setdefault("validation_files", self.data.validation_files or changes["input_files"])
        return self.replace(**changes | {"inference": True})


MODE_SWITCHES = {"virtual_graph": "DEFAULT", "pipeline": "PIPELINE", "ping_pong": "PHASED"}


def with_execution_mode(values: Values, mode: str) -> Values:
    """With 2020's three switches turned into the `execution_mode` that they select, starting from `mode`."""
    switches = {key: values[key] for key in MODE_SWITCHES if values.get(key) is not None}
    if sum(switches.values()) > 1:
        raise InputError("--virtual-graph, --pipeline and --ping-pong exclude each other. Keep one.")
    mode = values.get("execution_mode", mode)
    for key, on in switches.items():
        mode = MODE_SWITCHES[key] if on else "DEFAULT" if mode == MODE_SWITCHES[key] else mode
    return {key: value for key, value in values.items() if key not in switches} | (
        {"execution_mode": mode} if switches else {}
    )
