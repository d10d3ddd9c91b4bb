"""The nine GLUE layouts. Labels are in the order of Hugging Face's copy, whose files number them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    texts: tuple[str, ...]
    label: str
    labels: tuple[str, ...] = ("0", "1")  # none for a regression
    score: str = "accuracy"
    sample: str = "pairs"
    meanings: tuple[str, ...] = ()  # of labels that are numbers


_ENTAILMENT = ("entailment", "not_entailment")
LAYOUTS = {
    # It has no header.
    "COLA": Layout(("4",), "2", score="matthews", sample="acceptability", meanings=("unacceptable", "acceptable")),
    "MNLI": Layout(
        ("sentence1", "sentence2"), "gold_label", ("entailment", "neutral", "contradiction"), sample="inference"
    ),
    "MRPC": Layout(("#1 String", "#2 String"), "Quality", meanings=("not_equivalent", "equivalent")),
    "QNLI": Layout(("question", "sentence"), "label", _ENTAILMENT),
    "QQP": Layout(("question1", "question2"), "is_duplicate", meanings=("not_duplicate", "duplicate")),
    "RTE": Layout(("sentence1", "sentence2"), "label", _ENTAILMENT),
    "SST-2": Layout(("sentence",), "label", sample="sentiment", meanings=("negative", "positive")),
    "STS-B": Layout(("sentence1", "sentence2"), "score", (), "pearson", "similarity"),
    "WNLI": Layout(("sentence1", "sentence2"), "label", meanings=("not_entailment", "entailment")),
}
