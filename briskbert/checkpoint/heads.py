"""Which head a checkpoint has. Its config.json decides, where it says; tensors' names only where it does not."""

import re
from collections.abc import Sequence
from typing import Any

from briskbert.config.bert_config import Head
from briskbert.model.weights import Weights

_WITHOUT_A_TASK = ("BertModel", "BertForPreTraining", "BertForMaskedLM", "BertForNextSentencePrediction")
_CLASSIFIER, _SPAN = "BertForSequenceClassification", "BertForQuestionAnswering"
_OTHERS = {"BertForTokenClassification": "labels each token", "BertForMultipleChoice": "chooses among several texts"}


def stated_class(config: dict[str, Any]) -> str | None:
    """None also for the class of a pretrained model, which older trainers copied into what they fine-tuned."""
    names = config.get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else None
    return None if name in _WITHOUT_A_TASK else name


def head_of(weights: Weights, config: dict[str, Any]) -> Head:
    if "span.weight" in weights and stated_class(config) != _CLASSIFIER:
        return Head.SPAN
    if "classifier.weight" in weights:
        return Head.REGRESSOR if len(weights["classifier.weight"]) == 1 else Head.CLASSIFIER
    if "nsp.weight" in weights:
        return Head.PRETRAINING
    return Head.MASKED_LM if any(name.startswith("mlm.") for name in weights) else Head.NONE


def other_head(weights: Weights, config: dict[str, Any], labels: Sequence[str]) -> str | None:
    """What the model does, if that is not what any of our heads does. It completes "This model …"."""
    name, problem = stated_class(config), config.get("problem_type")
    if not {"classifier.weight", "span.weight"} & weights.keys():
        return None
    if name not in (None, _CLASSIFIER, _SPAN):
        return f"{_OTHERS.get(name, 'has a head of its own')} ({name})"
    if head_of(weights, config) is Head.SPAN:
        return None
    if name is None and ("pooler.weight" not in weights or any(re.match("[BI]-", label) for label in labels)):
        return _OTHERS["BertForTokenClassification"]
    if problem == "multi_label_classification":
        return f"gives several labels to a text ({problem})"
    return f"predicts {len(labels)} numbers at once" if problem == "regression" and len(labels) > 1 else None
