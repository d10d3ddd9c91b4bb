"""Where a 2020 configuration behaves otherwise. Its defaults for plain options are in config/defaults.py."""

import dataclasses

from briskbert.config.options import Options
from briskbert.data.plan import Plan
from briskbert.report.console import LineSettings
from briskbert.spec.runtime import IpuSettings

Names = tuple[str, ...]


def is_2020(options: Options) -> bool:
    return options.run.defaults == "2020"


def crops_vocabulary(options: Options) -> bool:
    """Whether ids past the word table become [UNK], and are no error. 2020's presets keep 30,400 rows."""
    return "vocab_length" in options.given or is_2020(options)


def doc_stride(options: Options) -> int | None:
    in_2020 = 128 if options.data.sequence_length >= 384 else 64
    return options.fine_tuning.doc_stride or (in_2020 if is_2020(options) else None)


def validation_names(options: Options, inputs: Names, held_out: Names) -> Names:
    """2020 validated the saved model, and on the training files unless it was given others."""
    if not is_2020(options):
        return held_out
    return () if options.checkpoint.no_model_save else held_out or inputs


def adapted_lines(lines: LineSettings, options: Options, plan: Plan) -> LineSettings:
    if not is_2020(options):
        return lines
    averaged = options.report.aggregate_metrics_over_steps or plan.steps_per_epoch
    return dataclasses.replace(lines, averaged_steps=averaged, logs_last_step=False)


def adapted_ipu(ipu: IpuSettings, options: Options) -> IpuSettings:
    return dataclasses.replace(ipu, fills_short_steps=False, matmul_chip="ipu1") if is_2020(options) else ipu
