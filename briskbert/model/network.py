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
from briskbert.spec.relative import RelativeKind
from briskbert.spec.tensors import RELATIVE_TABLE


class Network(nn.Module):
    def __init__(self, ops: Ops, spec: ModelSpec, weights: Weights, recomputes: bool = False) -> None:
        """Its parameters are these very tensors, and none trains yet. A pipeline's stage has only some of them."""
        super().__init__()
        self.ops, self.spec, self._recomputes = ops, spec, recomputes
        self.weights = {name: nn.Parameter(weights[name], False) for name in spec.tensors if name in weights}
        self.listed = nn.ParameterList(self.weights.values())  # where DistributedDataParallel looks for them
        device = next(iter(self.weights.values())).device
        # All examples of an update share the relative table, so its dropout follows from this key.
        self.update_key = torch.zeros((), dtype=torch.int32, device=device)
        if spec.relative:
            self._rows_by_distance = torch.tensor(spec.relative.rows_by_distance(spec.max_positional_length)).to(device)
        self._projected: dict[int, tuple[int, Tensor]] = {}  # each layer's whole table, with its weights' version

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
        relative = self._relative_table(encoder, layer, inputs.sequences.longest) if self.spec.relative else None
        return encoder.feed_forward(encoder.attend(x, inputs, layer, rows, relative), keys, layer)

    def _relative_table(self, encoder: Encoder, layer: int, longest: int) -> Tensor:
        """With a row for each distance. Outside training it is computed once, until the weights change."""
        reach, device = len(self._rows_by_distance) // 2, self.update_key.device
        rows = self._rows_by_distance[torch.arange(1 - longest, longest, device=device).clamp(-reach, reach) + reach]
        if self.training or torch.is_grad_enabled():
            # Far distances share their rows, which a CPU projects once. A GPU would sum their gradients in any order.
            shares = device.type == "cpu" and self.spec.relative_kind is RelativeKind.PRODUCTS
            rows, places = rows.unique_consecutive(return_inverse=True) if shares else (rows, None)
            table: Tensor = encoder.relative_table(layer, rows, self.update_key + rows.int())
            return table if places is None else table.index_select(0, places)
        version = sum(weight._version for weight in self.weights.values())
        if layer not in self._projected or self._projected[layer][0] != version:
            every_row = torch.arange(len(self.weights[RELATIVE_TABLE]), device=device)
            self._projected[layer] = version, encoder.relative_table(layer, every_row)
        return self._projected[layer][1].index_select(0, rows)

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
