"""For each head: how requests become examples, and logits answers."""

import pkgutil

from briskbert.serve.processors.base import Processor
from briskbert.spec import heads

# Each head's processor, and the options that shape its answers alone. A model imports only its own, to start sooner.
PROCESSORS: dict[heads.Head, tuple[str, tuple[str, ...]]] = {
    heads.PRETRAINING: ("masks:MaskProcessor", ()),
    heads.MASKED_LM: ("masks:MaskProcessor", ()),
    heads.NO_HEAD: ("masks:MaskProcessor", ()),  # It is never asked, as such a model gives only logits.
    heads.SPAN: ("spans:SpanProcessor", ("doc_stride", "max_query_length", "max_answer_length", "null_threshold")),
    heads.CLASSIFIER: ("labels:ClassProcessor", ("long_texts", "answer_threshold")),
    heads.REGRESSOR: ("labels:ValueProcessor", ("long_texts", "value_activation")),
    heads.MULTI_LABEL: ("labels:MultiLabelProcessor", ("long_texts", "label_threshold")),
    heads.TAGGER: ("tags:TagProcessor", ()),
    heads.EMBEDDER: (
        "vectors:VectorProcessor",
        ("pooling", "prompt", "prompt_name", "query_prompt", "document_prompt", "dimensions", "long_texts"),
    ),
}
ANSWER_KEYS = sorted({key for _, keys in PROCESSORS.values() for key in keys})


def idle_keys(given: set[str], head: heads.Head) -> set[str]:
    """Those that shape only the answers of other heads."""
    return given & {*ANSWER_KEYS} - {*PROCESSORS[head][1]}


def processor_class(head: heads.Head) -> type[Processor]:
    found: type[Processor] = pkgutil.resolve_name(f"{__name__}.{PROCESSORS[head][0]}")
    return found
