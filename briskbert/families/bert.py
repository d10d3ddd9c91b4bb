"""BERT (Devlin et al., 2018). MiniLM, TinyBERT and many others have its architecture and its names."""

from briskbert.spec.family import Family

BERT = Family(
    model_type="bert",
    title="BERT",
    class_prefix="Bert",
    tokenizer_class="BertTokenizer",
    config_keys={
        "vocab_length": "vocab_size",
        "hidden_size": "hidden_size",
        "ff_size": "intermediate_size",
        "num_layers": "num_hidden_layers",
        "attention_heads": "num_attention_heads",
        "position_rows": "max_position_embeddings",
        "segment_types": "type_vocab_size",
        "activation_type": "hidden_act",
        "layer_norm_eps": "layer_norm_eps",
        "dropout_prob": "hidden_dropout_prob",
        "attn_dropout_prob": "attention_probs_dropout_prob",
    },
    encoder_prefix="bert.",
    embeddings={
        "embeddings.word": "embeddings.word_embeddings",
        "embeddings.position": "embeddings.position_embeddings",
        "embeddings.segment": "embeddings.token_type_embeddings",
        "embeddings.norm": "embeddings.LayerNorm",
    },
    layers="encoder.layer.",
    in_layer={
        "qkv": ("attention.self.query", "attention.self.key", "attention.self.value"),
        "attention_out": ("attention.output.dense",),
        "attention_norm": ("attention.output.LayerNorm",),
        "ff_in": ("intermediate.dense",),
        "ff_out": ("output.dense",),
        "ff_norm": ("output.LayerNorm",),
    },
    in_heads={
        "pooler": "bert.pooler.dense",
        "mlm.transform": "cls.predictions.transform.dense",
        "mlm.norm": "cls.predictions.transform.LayerNorm",
        "mlm": "cls.predictions",
        "nsp": "cls.seq_relationship",
        "span": "qa_outputs",
        "tagger": "classifier",
        "classifier": "classifier",
    },
    decoder="cls.predictions.decoder",
)
