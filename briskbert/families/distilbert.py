"""DistilBERT (Sanh et al., 2019): BERT's layers under other names, without segments."""

from briskbert.spec.family import Family
from briskbert.spec.heads import LABEL, NEXT_SENTENCE, START_AND_END, Dense, Drop, Steps
from briskbert.spec.model import ModelSpec

_CLASSIFIER_DROPOUT = 0.2  # transformers' seq_classif_dropout


def _label_steps(spec: ModelSpec) -> Steps:
    drop = Drop(_CLASSIFIER_DROPOUT if spec.dropout_prob else 0.0)
    return Dense("pooler", spec.hidden_size, "Relu"), drop, Dense("classifier", len(spec.labels))


def _span_steps(spec: ModelSpec) -> Steps:
    return Drop(spec.dropout_prob), Dense("span", 2)


DISTILBERT = Family(
    model_type="distilbert",
    title="DistilBERT",
    class_prefix="DistilBert",
    tokenizer_class="DistilBertTokenizer",
    config_keys={
        "vocab_length": "vocab_size",
        "hidden_size": "dim",
        "ff_size": "hidden_dim",
        "num_layers": "n_layers",
        "attention_heads": "n_heads",
        "position_rows": "max_position_embeddings",
        "activation_type": "activation",
        "dropout_prob": "dropout",
        "attn_dropout_prob": "attention_dropout",
    },
    encoder_prefix="distilbert.",
    embeddings={
        "embeddings.word": "embeddings.word_embeddings",
        "embeddings.position": "embeddings.position_embeddings",
        "embeddings.norm": "embeddings.LayerNorm",
    },
    layers="transformer.layer.",
    in_layer={
        "qkv": ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        "attention_out": ("attention.out_lin",),
        "attention_norm": ("sa_layer_norm",),
        "ff_in": ("ffn.lin1",),
        "ff_out": ("ffn.lin2",),
        "ff_norm": ("output_layer_norm",),
    },
    in_heads={
        "pooler": "pre_classifier",
        "classifier": "classifier",
        "mlm.transform": "vocab_transform",
        "mlm.norm": "vocab_layer_norm",
        "mlm": "vocab_projector",
        "span": "qa_outputs",
        "tagger": "classifier",
    },
    decoder="vocab_projector",
    steps={LABEL.name: _label_steps, START_AND_END.name: _span_steps},
    lacks=(NEXT_SENTENCE,),
    usual={"drops_attention_output": False},
)
