"""How an option is declared, and how a value from a flag or a preset becomes its type."""

import codecs
import dataclasses
import math
import types
import typing
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeVar

from briskbert.base.errors import InputError, did_you_mean
from briskbert.base.files import user_path
from briskbert.base.text import parse_json, read_json_object

T = TypeVar("T")
Schedule = dict[int, float]
Overrides = dict[str, Any]

_BEYOND_ANY_COUNT = 10**18  # and within 64 bits
_TRUE, _FALSE = ("true", "t", "yes", "y", "1"), ("false", "f", "no", "n", "0")


class Scope(Enum):
    """Where an option has an effect. The value completes the sentence "It applies to …"."""

    IPU = "the PopART back end"
    PLACEMENT = "the PopART back end, and pipeline scaling"
    PIPELINE = "training with --execution-mode PIPELINE"
    PHASED = "PHASED execution on IPUs"
    PHASED_DECODER = "PHASED pretraining on IPUs"
    CPU_OR_GPU = "CPUs and GPUs"
    PYTORCH = "the PyTorch back end"
    PYTORCH_TRAINING = "training on the PyTorch back end"
    TRAINING = "training"
    REPLICAS = "training with several replicas"
    RESUME = "a run that resumes from a checkpoint"
    PRETRAINING = "pretraining"
    TEXT = "pretraining on text, where pairs and masks are drawn at load time"
    FRESH_DECODER = "pretraining on text, with a decoder's bias that no checkpoint brings"
    ROWS = "2020 .bin rows and TFRecords"
    SQUAD = "SQuAD"
    TABLE = "classification and regression"
    CLASSES = "classification"
    VALUES = "the answers of a model with one output"
    MULTI_LABEL = "--task MULTI_LABEL"
    TAGGING = "--task TAGGING"
    EMBEDDING = "--task EMBEDDING"
    PAIRS = "embeddings and reranking"
    MINING = "the training of a reranker, or of embeddings without a teacher"
    MINING_MODEL = "negatives that an embedding model mines"
    FIRST_STAGE = "a reranker whose data has no negatives, or that mines more"
    CANDIDATES = "a reranker that is scored over a corpus"
    PROMPTS = "embeddings, and a reranker's --first-stage"
    LONG_TEXTS = "classification, regression and reranking, and as `windows` an embedding model's documents"
    POOLING = "embeddings, and the training of a classifier or a regressor"
    NEW_HEAD = "a classifier's new labels, without a teacher"
    CALIBRATION = "the training of a classifier"
    ONE_CLASS = "a trained classifier with one label for each text"
    TARGET = "the training of a classifier with one label for each text"
    FOLDS = "the training of a classifier or a regressor, without a teacher or --mpi-size"
    PREDICT = "`predict` with embeddings"
    LABELS = "classification and tagging"
    LABELLED = "tables, tagging, embeddings and reranking"
    SPLIT = "tables, tagging, embeddings and reranking without validation files"
    TEACHER_AND_LABELS = "a teacher beside labelled rows, except of embeddings"
    SOFT_LABELS = "a teacher of classes, tags or answers"
    TEXT_FILES = "files of text, CSV or JSON"
    DELIMITED = "CSV and TSV files"
    SHEETS = "workbooks and JSON files"
    HEADERS = "CSV files, TSV files and workbooks"
    COLUMNS = "tables"
    WSD = "--lr-schedule wsd"
    SGD = "SGD"
    ADAM = "ADAMW, ADAM and LAMB"
    LAMB = "LAMB"
    POSITION_TABLE = "a model with a position table"
    LOCAL_LAYERS = "a model with local attention, such as ModernBERT"
    LRELU = "--activation-type LRelu"
    QUANTIZATION = "--quantization-aware"
    CHECKPOINT = "a run that starts from a checkpoint"
    VALIDATION = "training with validation data"
    INFERENCE = "inference"
    WANDB = "--wandb"
    WANDB_TRAINING = "training with --wandb"
    NOTHING = "no run: it is accepted for the sake of 2020 presets"


@dataclass(frozen=True)
class Option:
    key: str
    type: Any
    default: Any
    section: str
    help: str
    choices: tuple[str, ...] = ()
    least: float | None = None
    below: float | None = None
    positive: bool = False
    scope: Scope | None = None
    aliases: tuple[str, ...] = ()
    fixed_in_a_run: bool = True  # whether a resumed run must keep its value

    @property
    def flag(self) -> str:
        return flag(self.key)

    @property
    def optional(self) -> bool:
        return isinstance(self.type, types.UnionType)

    @property
    def kind(self) -> Any:
        """The type without `| None`."""
        return typing.get_args(self.type)[0] if self.optional else self.type

    def convert(self, value: Any, place: str) -> Any:
        """`value`, as text from a flag or as JSON or YAML from a preset, in this option's type."""
        if value is None and self.optional:
            return None
        try:
            if self.kind == Schedule:
                return _schedule(value)
            if self.kind == Overrides:
                return _overrides(value, place)
            if typing.get_origin(self.kind) is tuple:
                items = [] if value is None else value if isinstance(value, list | tuple) else [value]
                return tuple(self._scalar(typing.get_args(self.kind)[0], item) for item in items)
            return self._scalar(self.kind, value)
        except ValueError as error:
            raise InputError(f"{place}: {error}") from None

    def _scalar(self, kind: type, value: Any) -> Any:
        text = str(value).strip()
        if kind is bool:
            if text.lower() not in _TRUE + _FALSE:
                raise ValueError(f"expected true or false, not {value!r}.")
            return text.lower() in _TRUE
        if kind is str:
            if not isinstance(value, str | int | float):
                raise ValueError(f"expected text, not {value!r}.")
            if self.key == "encoding":
                return _encoding(text)
            return self._choice(text) if self.choices else str(value)
        number = _number(kind, value)
        if self.least is not None and number < self.least:
            raise ValueError(f"must be at least {self.least:g}, not {text}.")
        if self.positive and number <= 0:
            raise ValueError(f"must be above 0, not {text}.")
        below = self.below or (_BEYOND_ANY_COUNT if kind is int and not self.key.endswith("seed") else math.inf)
        if number >= below:
            raise ValueError(f"must be below {below:,}, not {text}.")
        return number

    def _choice(self, text: str) -> str:
        for choice in self.choices:
            if _folded(choice) == _folded(text):
                return choice
        raise ValueError(f"{text!r} is not one of {', '.join(self.choices)}.{did_you_mean(text, self.choices)}")


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def option(default: T, help: str, **details: Any) -> T:
    """Declare a field of a section. `details` are the further fields of `Option`."""
    metadata = {"help": help, **details}
    return dataclasses.field(default=default, metadata=metadata)


def free_option(default: T, help: str, **details: Any) -> T:
    """One that may change when a run resumes.

    It leaves the result alone, or it acts through the data, the update size or the run's length, which are compared
    themselves.
    """
    return option(default, help, fixed_in_a_run=False, **details)


def _folded(choice: str) -> str:
    return choice.lower().replace("-", "").replace("_", "")


def _encoding(name: str) -> str:
    try:
        "".encode(name).decode(name)
        return codecs.lookup(name).name
    except (LookupError, ValueError):
        raise ValueError(f"{name!r} is not an encoding. Give one such as utf-8, cp1252 or shift_jis.") from None


def _number(kind: type, value: Any) -> int | float:
    """Also from text, because YAML 1.1 reads `1e-4` as a string."""
    wanted = "a whole number" if kind is int else "a number"
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        hint = " Write it with a decimal point and no thousands separator." if "," in str(value) else ""
        raise ValueError(f"expected {wanted}, not {value!r}.{hint}")
    if kind is float:
        return number
    return int(value) if str(value).isdecimal() else int(number)


def _schedule(value: Any) -> Schedule:
    """From `0:1e-4 512:5e-5`, or from a mapping, which may be JSON text."""
    if not isinstance(value, dict):
        text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
        if text.lstrip().startswith("{"):
            return _schedule(parse_json(text, "the schedule"))
        entries = [entry.split(":") for entry in text.split()]
        if any(len(entry) != 2 for entry in entries):
            raise ValueError(f"expected entries such as 0:1e-4 512:5e-5, not {text!r}.")
        value = dict(entries)
    schedule = {int(_number(int, key)): _number(float, rate) for key, rate in value.items()}
    if any(key < 0 or rate < 0 for key, rate in schedule.items()):
        raise ValueError("a schedule has no negative entries.")
    return dict(sorted(schedule.items()))


def _overrides(value: Any, place: str) -> Overrides:
    if isinstance(value, str):
        value = parse_json(value, place) if value.lstrip().startswith("{") else read_json_object(user_path(value))
    if not isinstance(value, dict):
        raise ValueError(f'expected options in curly braces, such as {{"batch_size": 8}}, not {value!r}.')
    return value
