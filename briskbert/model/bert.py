"""BERT (Devlin et al., 2018) over unpadded tokens.

T tokens in B sequences, M of them masked; H is the hidden size and V the vocabulary's. Two things differ from the
textbook, and neither changes a result: there is no padding, and once the last layer has attended it goes on with only
the rows that the head reads.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from briskbert.config.bert_config import BertConfig, Head
from briskbert.ops.plain import Ops
from briskbert.ops.quantization import quantized_linear
from briskbert.ops.settings import Activation, Dropout, Sequences


@dataclass(frozen=True)
class Inputs:
    ids: Tensor  # [T]
    segments: Tensor  # [T]
    sequences: Sequences
    masked: Tensor  # [M]
    keys: Tensor  # [T], which fix each token's dropout


def _parameter(*shape: int) -> nn.Parameter:
    """Without values: `initialise` or a checkpoint supplies them."""
    return nn.Parameter(torch.empty(shape, device="meta"))


class Dense(nn.Module):
    """x · weightᵀ. The bias is left to the operation that follows, which adds it in the same pass over memory."""

    def __init__(self, ops: Ops, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__()
        self.ops = ops
        self.weight = _parameter(outputs, inputs)
        self.bias: Any = _parameter(outputs) if bias else None  # only attention goes without

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.linear(x, self.weight)

    def biased(self, x: Tensor) -> Tensor:
        """With the bias, where no such operation follows."""
        return self.ops.linear(x, self.weight, self.bias)


class QuantizedDense(Dense):
    """The product as int8 inference will round it, with scales that train."""

    def __init__(self, ops: Ops, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__(ops, inputs, outputs, bias)
        self.balance, self.clip = _parameter(inputs), _parameter(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return quantized_linear(x, self.weight, self.balance, self.clip)

    def biased(self, x: Tensor) -> Tensor:
        return self(x) if self.bias is None else (self(x) + self.bias).to(x.dtype)


class AddNorm(nn.Module):
    """layer_norm(dropout(x + bias) + residual)"""

    def __init__(self, ops: Ops, config: BertConfig) -> None:
        super().__init__()
        self.ops, self.eps = ops, config.layer_norm_eps
        self.weight, self.bias = _parameter(config.hidden_size), _parameter(config.hidden_size)

    def forward(
        self, x: Tensor, bias: Tensor | None = None, dropout: Dropout | None = None, residual: Tensor | None = None
    ) -> Tensor:
        return self.ops.add_norm(x, bias, dropout, residual, self.weight, self.bias, self.eps)


class _Block(nn.Module):
    def __init__(self, ops: Ops, config: BertConfig) -> None:
        super().__init__()
        self.ops, self.config = ops, config
        self.activation = Activation(config.activation_type, config.leak)

    def drop(self, rate: float, keys: Tensor, site: int) -> Dropout:
        return Dropout(rate if self.training else 0.0, keys, site)


class Embeddings(_Block):
    def __init__(self, ops: Ops, config: BertConfig) -> None:
        super().__init__(ops, config)
        self.word = _parameter(config.vocab_length, config.hidden_size)
        self.position = _parameter(config.max_positional_length, config.hidden_size)
        self.segment = _parameter(config.segment_types, config.hidden_size)
        self.norm = AddNorm(ops, config)

    def forward(self, inputs: Inputs) -> Tensor:
        word = self.word if self.config.update_embedding_dict else self.word.detach()
        x = self.ops.embed(
            (word, self.position, self.segment), (inputs.ids, inputs.sequences.positions, inputs.segments)
        )
        return self.ops.dropout(self.norm(x), self.drop(self.config.dropout_prob, inputs.keys, site=0))


class Layer(_Block):
    def __init__(self, ops: Ops, config: BertConfig, index: int) -> None:
        super().__init__(ops, config)
        hidden, inner = config.hidden_size, config.ff_size
        dense = QuantizedDense if config.quantization_aware else Dense
        self.site = 2 + 3 * index
        self.qkv = dense(ops, hidden, 3 * hidden, config.attention_bias)
        self.attention_out = dense(ops, hidden, hidden, config.attention_bias)
        self.attention_norm = AddNorm(ops, config)
        self.ff_in = dense(ops, hidden, inner)
        self.ff_out = dense(ops, inner, hidden)
        self.ff_norm = AddNorm(ops, config)

    def forward(self, x: Tensor, inputs: Inputs, rows: Tensor | None = None) -> Tensor:
        """[T, H] to [T, H], or to just `rows` of it."""
        config, keys = self.config, inputs.keys
        dropout = self.drop(config.attn_dropout_prob, keys, self.site)
        context = self.ops.attention(self.qkv.biased(x), inputs.sequences, config.attention_heads, dropout)
        if rows is not None:
            x, context, keys = (tensor.index_select(0, rows) for tensor in (x, context, keys))

        dropout = self.drop(config.dropout_prob, keys, self.site + 1)
        x = self.attention_norm(self.attention_out(context), self.attention_out.bias, dropout, residual=x)

        inner = self.ops.bias_activation(self.ff_in(x), self.ff_in.bias, self.activation)
        dropout = self.drop(config.dropout_prob, keys, self.site + 2)
        return self.ff_norm(self.ff_out(inner), self.ff_out.bias, dropout, residual=x)


class MaskedWords(_Block):
    """[M, H] to [M, V], through the word table."""

    def __init__(self, ops: Ops, config: BertConfig) -> None:
        super().__init__(ops, config)
        if not config.no_cls_layer:
            self.transform = Dense(ops, config.hidden_size, config.hidden_size)
            self.norm = AddNorm(ops, config)
        self.bias = _parameter(config.vocab_length) if config.projection_bias else None

    def forward(self, x: Tensor, word_table: Tensor) -> Tensor:
        if not self.config.no_cls_layer:
            x = self.norm(self.ops.bias_activation(self.transform(x), self.transform.bias, self.activation))
        return self.ops.linear(x, word_table, self.bias)


class Bert(_Block):
    def __init__(self, ops: Ops, config: BertConfig) -> None:
        super().__init__(ops, config)
        hidden = config.hidden_size
        self.embeddings = Embeddings(ops, config)
        self.layers = nn.ModuleList(Layer(ops, config, index) for index in range(config.num_layers))
        if config.predicts_words:
            self.mlm = MaskedWords(ops, config)
        if config.pools:
            self.pooler = Dense(ops, hidden, hidden)
        if config.head == Head.PRETRAINING:
            self.nsp = Dense(ops, hidden, 2)
        if config.head == Head.SPAN:
            self.span = Dense(ops, hidden, 2)
        if config.head in (Head.CLASSIFIER, Head.REGRESSOR):
            self.classifier = Dense(ops, hidden, len(config.labels))

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        return self.head(self.encode(self.embeddings(inputs), inputs, range(len(self.layers))), inputs)

    def encode(self, x: Tensor, inputs: Inputs, layers: range) -> Tensor:
        for index in layers:
            x = self.layers[index](x, inputs, self.rows_read(inputs) if index == len(self.layers) - 1 else None)
        return x

    def rows_read(self, inputs: Inputs) -> Tensor | None:
        """The masked tokens, then each sequence's [CLS]; None if the head reads every token."""
        rows = [inputs.masked] if self.config.predicts_words else []
        if self.config.pools:
            rows.append(inputs.sequences.offsets[:-1])
        return torch.cat(rows) if rows else None

    def head(self, x: Tensor, inputs: Inputs) -> dict[str, Tensor]:
        """The logits by name: mlm [M, V], nsp [B, 2], start and end [T], label [B, labels]; or hidden [T, H]."""
        head, logits = self.config.head, {}
        if head == Head.NONE:
            return {"hidden": x}
        if head == Head.SPAN:
            return dict(zip(("start", "end"), self.span.biased(x.float()).unbind(1), strict=True))
        if self.config.predicts_words:
            masked, x = x.split([len(inputs.masked), len(x) - len(inputs.masked)])
            logits["mlm"] = self.mlm(masked, self.embeddings.word)
        if head == Head.PRETRAINING:
            logits["nsp"] = self.nsp.biased(self.pooler.biased(x.float()).tanh())
        elif self.config.pools:
            dropout = self.drop(self.config.dropout_prob, inputs.keys[inputs.sequences.offsets[:-1]], site=1)
            logits["label"] = self.classifier.biased(self.ops.dropout(self.pooler.biased(x.float()).tanh(), dropout))
        return logits
