"""The start-up check: a tiny model of the same kind must give the answers of the portable kernels."""

import dataclasses
from collections.abc import Callable

import numpy as np

from briskbert.backends.session import Session
from briskbert.data.examples import Arrays, Example, collate
from briskbert.spec.heads import NO_HEAD
from briskbert.spec.model import ModelSpec

Open = Callable[[str, ModelSpec, Arrays], Session]  # for an instruction set


def _tiny(spec: ModelSpec) -> ModelSpec:
    """Keeps the activation, the head and the pooling, and any gate, rotary positions, window and projection."""
    local_layers = tuple(sorted(set(spec.local_layers)))
    layers = tuple(dataclasses.replace(layer, outputs=21) for layer in spec.embedding.layers)
    return dataclasses.replace(
        spec,
        labels=spec.labels[:21],
        embedding=dataclasses.replace(spec.embedding, layers=layers),
        vocab_length=19,
        hidden_size=76,  # The sizes leave partial vectors, and have one whole group for int8's rotation.
        embedding_size=spec.embedding_size and 22,
        ff_size=70,
        num_layers=len(local_layers),
        attention_heads=2,
        max_positional_length=39,
        local_layers=local_layers,
        local_attention=10,
    )


def distance_from_portable(open_session: Open, instruction_set: str, spec: ModelSpec) -> float:
    """The largest difference in any token's hidden state, or in what the model's own head gives. Both are near 1."""
    tiny = _tiny(spec)
    # numpy.random is slow to import. Weights from -0.1 to 0.1 keep attention too soft to magnify any rounding.
    places = np.arange(max(tensor.size for tensor in tiny.tensors.values()) + 99, dtype=np.float64)
    noise = (places**2 * 0.6180339887 % 1 / 5 - 0.1).astype(np.float32)
    weights = {
        name: noise[start : start + tensor.size].reshape(tensor.shape) + name.endswith("norm.weight")
        for start, (name, tensor) in enumerate(tiny.tensors.items())
    }
    # Together the lengths give whole tiles and lower ones, with an odd and an even number of keys.
    segments = max(1, spec.segment_types)
    batch = collate([Example(np.arange(n) % 19, np.arange(n) % segments, masked=np.arange(2)) for n in (39, 14)])
    distances = []
    for model in dataclasses.replace(tiny, head=NO_HEAD), tiny:
        one, other = (open_session(name, model, weights).infer(batch) for name in (instruction_set, "portable"))
        distances += [np.abs(one[name] - right).max() for name, right in other.items()]
    return float(np.max(distances))
