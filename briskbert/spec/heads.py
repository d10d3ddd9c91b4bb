"""A head is its outputs. Each reads some rows of the encoder's result, and takes them through a list of steps."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from briskbert.spec.model import ModelSpec

TANH = "Tanh"  # an activation that only heads have
# In the order of Pooling in custom_ops/pooling.h, which is also the order in which older folders join several.
POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
FIRST_TOKEN = ("cls",)
SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")
QUERY, PASSAGE = ("query",), ("document", "passage", "corpus")  # the names that a prompt for each may have


class Rows(Enum):
    TOKENS = "tokens"
    MASKED = "masked"  # the tokens whose word is predicted
    FIRST = "first"  # one for each sequence: its first token, unless the model pools its tokens in another way


@dataclass(frozen=True)
class Dense:
    """layer_norm(activation(x · weightᵀ + bias)). `name` and `norm` are the names of its modules."""

    name: str
    outputs: int
    activation: str | None = None
    norm: str | None = None
    bias: bool = True


@dataclass(frozen=True)
class Drop:
    rate: float


@dataclass(frozen=True)
class TiedDecoder:
    """The product with the word table."""

    bias: str | None


@dataclass(frozen=True)
class UnitLength:
    """Each row over its Euclidean length. It is the last step."""


Steps = tuple[Dense | Drop | TiedDecoder | UnitLength, ...]
StepsOf = Callable[["ModelSpec"], Steps]


@dataclass(frozen=True)
class Output:
    name: str
    rows: Rows
    steps: StepsOf  # as BERT has them. A family may give its own.
    columns: tuple[str, ...] = ()  # if each column is handed out by itself, under these names

    @property
    def names(self) -> tuple[str, ...]:
        return self.columns or (self.name,)


@dataclass(frozen=True)
class Head:
    name: str
    outputs: tuple[Output, ...]
    class_suffix: str  # of transformers' class, after the family's prefix
    served_names: tuple[str, ...]  # transformers' name for each of `logit_names`
    task: str = "PRETRAINING"  # the one that a model with this head does
    pipeline_tag: str = "fill-mask"
    purpose: str = ""
    problem_type: str | None = None  # for a head that has a label or a number for each text
    has_labels: bool = False
    is_original: bool = True  # PopART and the fixed graph have only these

    def __post_init__(self) -> None:
        if len({output.rows is Rows.TOKENS for output in self.outputs}) > 1:
            raise ValueError("the last layer goes on either with every token or with a few, so outputs cannot mix them")

    def __str__(self) -> str:
        return self.name

    @property
    def is_fine_tuned(self) -> bool:
        return self.task != "PRETRAINING"

    @property
    def logit_names(self) -> list[str]:
        return [name for output in self.outputs for name in output.names]

    def output_of(self, logit_name: str) -> Output:
        return next(output for output in self.outputs if logit_name in output.names)

    def reads(self, rows: Rows) -> bool:
        return any(output.rows is rows for output in self.outputs)


def word_steps(spec: "ModelSpec", activation: str | None = None) -> Steps:
    transform = Dense("mlm.transform", spec.embedding_width, activation or spec.activation_type, norm="mlm.norm")
    decoder = TiedDecoder("mlm.bias" if spec.projection_bias else None)
    return (decoder,) if spec.no_cls_layer else (transform, decoder)


def _next_sentence_steps(spec: "ModelSpec") -> Steps:
    return Dense("pooler", spec.hidden_size, TANH), Dense("nsp", 2)


def _label_steps(spec: "ModelSpec") -> Steps:
    return Dense("pooler", spec.hidden_size, TANH), Drop(spec.dropout_prob), Dense("classifier", len(spec.labels))


def _span_steps(spec: "ModelSpec") -> Steps:
    return (Dense("span", 2),)


def _tag_steps(spec: "ModelSpec") -> Steps:
    return Drop(spec.dropout_prob), Dense("tagger", len(spec.labels))


def _embedding_steps(spec: "ModelSpec") -> Steps:
    return *spec.embedding.layers, *[UnitLength()] * spec.embedding.unit_length


def _no_steps(spec: "ModelSpec") -> Steps:
    return ()


WORDS = Output("mlm", Rows.MASKED, word_steps)
NEXT_SENTENCE = Output("nsp", Rows.FIRST, _next_sentence_steps)
LABEL = Output("label", Rows.FIRST, _label_steps)
START_AND_END = Output("span", Rows.TOKENS, _span_steps, columns=("start", "end"))
TAGS = Output("tags", Rows.TOKENS, _tag_steps)
VECTOR = Output("embedding", Rows.FIRST, _embedding_steps)

PRETRAINING = Head(
    "pretraining",
    (WORDS, NEXT_SENTENCE),
    "ForPreTraining",
    ("prediction_logits", "seq_relationship_logits"),
    purpose="masked words and next sentences",
)
MASKED_LM = Head("masked_lm", (WORDS,), "ForMaskedLM", ("logits",), purpose="masked words")
SPAN = Head(
    "span",
    (START_AND_END,),
    "ForQuestionAnswering",
    ("start_logits", "end_logits"),
    task="SQUAD",
    pipeline_tag="question-answering",
    purpose="extractive question answering",
)
CLASSIFIER = Head(
    "classifier",
    (LABEL,),
    "ForSequenceClassification",
    ("logits",),
    task="CLASSIFICATION",
    pipeline_tag="text-classification",
    purpose="classification",
    problem_type="single_label_classification",
    has_labels=True,
)
REGRESSOR = replace(CLASSIFIER, name="regressor", task="REGRESSION", purpose="regression", problem_type="regression")
RERANKING = "RERANKING"  # the task that fits a regressor's one output to yes and no
MULTI_LABEL = replace(
    CLASSIFIER,
    name="multi_label",
    task="MULTI_LABEL",
    purpose="classification with several labels",
    problem_type="multi_label_classification",
    is_original=False,
)
TAGGER = Head(
    "tagger",
    (TAGS,),
    "ForTokenClassification",
    ("logits",),
    task="TAGGING",
    pipeline_tag="token-classification",
    purpose="tagging",
    has_labels=True,
    is_original=False,
)
EMBEDDER = Head(
    "embedder",
    (VECTOR,),
    "Model",
    ("sentence_embedding",),
    task="EMBEDDING",
    pipeline_tag="sentence-similarity",
    purpose="embeddings",
    is_original=False,
)
NO_HEAD = Head("none", (Output("hidden", Rows.TOKENS, _no_steps),), "Model", ("last_hidden_state",))


@dataclass(frozen=True)
class Embedding:
    """The defaults are what sentence-transformers makes of a plain encoder."""

    pooling: tuple[str, ...] = ("mean",)  # several are joined end to end
    layers: tuple[Dense, ...] = ()
    unit_length: bool = False
    prompts: tuple[tuple[str, str], ...] = ()  # each name, and what it puts before a text
    default_prompt_name: str | None = None
    pools_prompt: bool = True
    lower_case: bool = False
    similarity: str = "cosine"
    # Where ranking cuts each kind of text. They stay out of the repr, by which a resumed run knows its teacher.
    query_length: int | None = field(default=None, repr=False)
    document_length: int | None = field(default=None, repr=False)

    def prompt(self, *names: str) -> str:
        """The first of these that the model has, or else its default one."""
        prompts = dict(self.prompts)
        return next((prompts[name] for name in (*names, self.default_prompt_name) if name in prompts), "")

    def with_prompts(self, query: str | None, document: str | None) -> "Embedding":
        """Each takes the place of the model's own under all of that one's names. None leaves it as it is."""
        prompts = dict(self.prompts)
        for (name, *others), text in (QUERY, query), (PASSAGE, document):
            prompts |= {} if text is None else dict.fromkeys([name, *prompts.keys() & others], text)
        return replace(self, prompts=tuple(prompts.items()))

    def __str__(self) -> str:
        parts = [f"{' and '.join(self.pooling)} pooling", *(f"a dense layer of {step.outputs}" for step in self.layers)]
        parts += ["unit length"] * self.unit_length
        return ", ".join(parts + [f"the prompt {name} {text!r}" for name, text in self.prompts if text])
