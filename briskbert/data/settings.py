"""How one set of files becomes examples."""

from dataclasses import dataclass, field
from pathlib import Path

from briskbert.config.sections import FineTuningOptions, PretrainingOptions
from briskbert.data.cache import Cache
from briskbert.data.held_out import HeldOut
from briskbert.data.readers.formats import Reading


@dataclass(frozen=True)
class DataSpec:
    task: str
    trains: bool  # or else the set is scored
    reading: Reading
    cache: Cache
    pretraining: PretrainingOptions
    fine_tuning: FineTuningOptions
    seed: int
    max_examples: int | None
    sequence_length: int
    longest: int  # what the model takes
    mask_tokens: int  # the most in a sequence
    doc_stride: int | None  # None where it follows from each question's length
    validation_split: float  # 0 where other files are scored
    # Columns that the user names must exist. Those that only a model remembers may give way to detection.
    requires_text_columns: bool
    requires_label_column: bool
    requires_label_columns: bool = False
    partly_labelled: bool = False  # whether a file is in --unlabelled-files too, so that an empty label means none yet
    label_names: tuple[str, ...] = ()  # what the labels 0, 1, 2 and so on mean
    best_score: str | None = None  # if it is not the task's usual one
    task_is_given: bool = False  # by a flag or a preset, and not taken from the starting model
    length_is_given: bool = False  # in the same way
    may_lengthen: bool = False  # whether the length is raised to suit the texts
    may_hold_out: bool = False  # whether a large table spares some rows without a `validation_split`
    held_out: HeldOut = field(default_factory=HeldOut)  # by earlier runs and, once its files are read, by this one
    resumes_earlier_release: bool = False  # whose run must go on with the examples that it had
    files: tuple[Path, ...] = ()

    def length_for(self, own: int | None) -> int:
        """An embedding model may have a length of its `own` for queries, or for documents."""
        return min(own, self.longest) if own and not self.length_is_given else self.sequence_length
