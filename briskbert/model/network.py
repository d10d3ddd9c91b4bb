"""The encoder as a PyTorch module, over unpadded tokens.

Once the last layer has attended, it goes on with only the rows that the head reads. That changes no result.
"""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from briskbert.model.encoder import Encoder, Inputs
from briskbert.model.weights import Weights
from briskbert.ops.plain import Ops
from briskbert.spec.heads import Rows
from briskbert.spec.model import ModelSpec


class Network(nn.Module):
    def __init__(self, ops: Ops, spec: ModelSpec, weights: Weights, recomputes: bool = False) -> None:
        """Its parameters are these very tensors, and none trains yet. A pipeline's stage has only some of them."""
        super().__init__()
        self.ops, self.spec, self._recomputes = ops, spec, recomputes
        self.weights = {name: nn.Parameter(weights[name], False) for name in spec.tensors if name in weights}
        self.listed = nn.ParameterList(self.weights.values())  # where DistributedDataParallel looks for them

    @property
    def encoder(self) -> Encoder:
        return Encoder(self.ops, self.spec, self.weights, self.training)

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        return self.head(self.encode(self.encoder.embed(inputs), inputs, range(self.spec.num_layers)), inputs)

    def encode(self, x: Tensor, inputs: Inputs, layers: range) -> Tensor:
        for layer in layers:
            if self._recomputes:
                x = checkpoint(self.layer, x, inputs, layer, use_reentrant=False)
            else:
                x = self.layer(x, inputs, layer)
        return x

    def layer(self, x: Tensor, inputs: Inputs, layer: int) -> Tensor:
        ops = self.ops.int8 if self.ops.int8 and self.training else self.ops  # so scores are those of the saved model
        encoder, rows, keys = Encoder(ops, self.spec, self.weights, self.training), None, inputs.keys
        if layer == self.spec.num_layers - 1 and not (self.spec.head.reads(Rows.TOKENS) or self.spec.pools):
            rows = torch.cat([_indices(output.rows, inputs) for output in self.spec.head.outputs])
            keys = keys[rows]
        return encoder.feed_forward(encoder.attend(x, inputs, layer, rows), keys, layer)

    def head(self, x: Tensor, inputs: Inputs) -> dict[str, Tensor]:
        """The logits by name, each with a row for every token, masked token or sequence."""
        logits: dict[str, Tensor] = {}
        x, start = self.encoder.finish(x), 0
        for output in self.spec.head.outputs:
            rows, keys = x, inputs.keys
            if self.spec.pools:
                rows, keys = self.ops.pool(x, inputs.sequences, self.spec.pooling), keys[_indices(output.rows, inputs)]
            elif output.rows is not Rows.TOKENS:
                keys = keys[_indices(output.rows, inputs)]
                rows, start = x[start : start + len(keys)], start + len(keys)
            # Only the product with the word table is large enough to gain from a narrower type.
            logits |= self.encoder.logits(output, rows if output.rows is Rows.MASKED else rows.float(), keys)
        return logits


def _indices(rows: Rows, inputs: Inputs) -> Tensor:
    indices: Tensor = inputs.masked if rows is Rows.MASKED else inputs.sequences.offsets[:-1]
    return indices
