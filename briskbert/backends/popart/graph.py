"""The graph that PopART compiles: BERT with its placement, its inputs, its loss and its anchors."""

import hashlib
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from briskbert.backends.popart.program import Program
from briskbert.checkpoint.legacy.popart_names import swap_layout
from briskbert.config.bert_config import Head
from briskbert.config.placement import Location
from briskbert.graph.builder import Builder
from briskbert.graph.layers import Layers
from briskbert.graph.models import POPART_OPSET
from briskbert.model.weights import POSITION_TABLE, WORD_TABLE, Weights
from briskbert.tasks.objectives import Kind, Objective

LOSS = "loss"
_GRAPHCORE = "ai.graphcore"


class Slices(NamedTuple):
    """Of a serialised product's weight, which is [in, out]."""

    node: str
    axis: int
    parts: int


class PopartGraph(Layers):
    """Weights that are not `variables` become constants, because PopART trains every initializer."""

    def __init__(self, program: Program, weights: Weights, variables: Collection[str], dtype: Any) -> None:
        super().__init__(Builder(POPART_OPSET, dtype), program.config, weights, (program.rows, program.length))
        self.program, self._variables = program, variables
        self._constants: dict[str, str] = {}
        self.sliced: dict[str, Slices] = {}  # by the weight's name in the graph

    def weight(self, name: str) -> str:
        if name in self._variables:
            return super().weight(name)
        if name not in self._constants:
            self._constants[name] = self.b.constant(swap_layout(name, self.weights[name], self.words_by_column).numpy())
        return self._constants[name]

    def matmul(self, x: str, matrix: str, module: str) -> str:
        asked, (mode, factor) = self.program.options.placement, self.program.slices(module)
        attributes: dict[str, Any] = {}
        if not asked.use_default_available_memory_proportion:
            attributes["__available_memory"] = self.program.matmul_share
        if factor > 1:
            attributes |= {
                "__serialize_matmul_mode": mode,
                "__serialize_matmul_factor": factor,
                "__serialize_matmul_precision": 1,
            }
        product = self.b.node("MatMul", x, matrix, **attributes)
        if factor > 1:
            self.sliced[matrix] = Slices(self.b.graph.node[-1].name, int(mode == "output_channels"), factor)
        return product

    def constants_digest(self) -> str:
        digest = hashlib.sha256()
        for node in self.b.graph.node:
            digest.update(node.attribute[0].t.raw_data if node.op_type == "Constant" else b"")
        return digest.hexdigest()[:16]

    def dropout(self, x: str, rate: float) -> str:
        return self.b.node("Dropout", x, ratio=float(rate)) if rate and self.program.training else x

    def norm(self, x: str, module: str) -> str:
        inputs = x, self.weight(f"{module}.weight"), self.weight(f"{module}.bias")
        return self.b.nodes(
            "GroupNormalization", inputs, 3, _GRAPHCORE, num_groups=1, epsilon=self.config.layer_norm_eps
        )[0]

    def activation(self, x: str) -> str:
        kind = self.config.activation_type
        return self.b.node(kind, x, domain=_GRAPHCORE) if kind in ("Gelu", "GeluErf") else super().activation(x)

    def _at(self, place: Location, name: str) -> AbstractContextManager[None]:
        attributes = {
            "DEFAULT": {"__ipu_number": place.ipu},
            "PIPELINE": {"__ipu_number": place.ipu, "__pipeline_stage": place.stage},
            "PHASED": {"__execution_phase": place.stage},
        }
        return self.b.scope(name, **attributes[self.program.placement.mode])

    def _embed(self) -> tuple[str, str]:
        """The embeddings, and each token's sequence number."""
        b, placement, host = self.b, self.program.placement, self.program.options.placement.host_embedding
        tokens = self.program.rows * self.program.length
        with self._at(placement.words, "Embedding"):
            if host == "NONE":
                words = self.look_up_words(b.input("indices", np.int32, [tokens]))
                words = words if self.config.update_embedding_dict else b.node("Detach", words, domain=_GRAPHCORE)
            else:
                words = b.node("Identity", b.input("indices_expanded", b.dtype, [tokens, self.config.hidden_size]))
        with self._at(placement.embeddings, "Embedding"):
            if host == "ALL":
                words = b.node("Add", words, b.input("pos_expanded", b.dtype, [tokens, self.config.hidden_size]))
            elif host != "MERGE":
                words = self.add_positions(words, b.input("positions", np.int32, [tokens]))
            x = self.embeddings(words, b.input("segments", np.int32, [tokens]))
            # An input may stream to one IPU only. This copy is what travels down the pipeline.
            return x, b.node("Detach", b.input("sequence_ids", np.int32, [tokens]), domain=_GRAPHCORE)

    def host_inputs(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Those of the packed inputs that this graph has, with any lookups that the host does."""
        host = self.program.options.placement.host_embedding
        inputs = inputs | {"head_sequence_ids": inputs["sequence_ids"]}
        if host != "NONE":
            words, positions = (
                self.weights[WORD_TABLE].numpy()[inputs["indices"]],
                self.weights[POSITION_TABLE].numpy()[inputs["positions"]],
            )
            expanded = {"indices_expanded": words + positions if host == "MERGE" else words, "pos_expanded": positions}
            inputs = inputs | {name: values.astype(self.b.dtype) for name, values in expanded.items()}
        return {entry.name: inputs[entry.name] for entry in self.b.graph.input}

    def build(self, objectives: Sequence[Objective], watched: Collection[str]) -> list[str]:
        """Returns the anchors: in inference the logits; in training each label's loss and prediction, and `watched`."""
        b, program, config, placement = self.b, self.program, self.config, self.program.placement
        x, sequence_ids = self._embed()
        masks: dict[int, str] = {}
        for index, (attention, feed_forward) in enumerate(placement.layers):
            with self._at(attention, f"Layer{index}"):
                masks[attention.stage] = masks.get(attention.stage) or self.mask_by_sequence(sequence_ids)
                x = self.attention(x, masks[attention.stage], index)
            with self._at(feed_forward, f"Layer{index}"):
                x = self.feed_forward(x, index)

        logits: dict[str, tuple[str, list[int], Location]] = {}
        with self._at(placement.head, "Head"):
            if config.pools:
                shape = [program.rows * program.pack, len(config.labels) or 2]
                first = b.node("Gather", x, b.input("first_slots", np.int32, shape[:1]))
                logits["nsp" if config.predicts_words else "label"] = self.classify(first), shape, placement.head
            if config.head == Head.SPAN:
                # A pipeline cannot restore one tensor both for the first layers' backward pass and for the head.
                head_ids = b.input("head_sequence_ids", np.int32, [program.rows * program.length])
                for name, scores in zip(("start", "end"), self.span(x), strict=True):
                    logits[name] = (
                        self._by_sequence(scores, head_ids),
                        [program.rows * program.pack, program.length],
                        placement.head,
                    )
            if config.head == Head.NONE:
                logits["hidden"] = x, [program.rows * program.length, config.hidden_size], placement.head
            if config.predicts_words:
                shape = [program.rows * program.mask_slots, config.vocab_length]
                masked = self.transform_words(b.node("Gather", x, b.input("masked_slots", np.int32, shape[:1])))
        if config.predicts_words:
            with self._at(placement.decoder, "MLM"):
                logits["mlm"] = self.decode_words(masked), shape, placement.decoder

        for name, (value, shape, place) in logits.items():
            if not program.training or name in watched:
                with self._at(place, "Output"):
                    b.output(name, value, shape)
        if program.training:
            terms = [self._loss(objective, *logits[objective.name]) for objective in objectives]
            with self._at(placement.decoder if config.predicts_words else placement.head, "Loss"):
                b.output(LOSS, b.node("Sum", *terms), [], np.float32)
        return [output.name for output in b.graph.output if output.name != LOSS]

    def _by_sequence(self, scores: str, sequence_ids: str) -> str:
        """[rows x pack, length]: a row's scores once for each of its sequences, with the other tokens masked."""
        b, rows, pack, length = self.b, self.program.rows, self.program.pack, self.program.length
        in_sequence = b.node(
            "Equal", b.reshape(sequence_ids, rows, 1, length), b.constant(np.arange(1, pack + 1)[:, None], np.int32)
        )
        return b.reshape(b.node("Add", b.reshape(scores, rows, 1, length), self.mask(in_sequence)), rows * pack, length)

    def _loss(self, objective: Objective, logits: str, shape: list[int], place: Location) -> str:
        """The weighted sum. The host sets the weights, so it is this micro-batch's share of the whole update's loss."""
        b, name, slots = self.b, objective.name, shape[:1]
        with self._at(place, "Loss"):
            if objective.kind is Kind.VALUE:
                error = b.node(
                    "Sub", b.cast(b.reshape(logits, *slots), np.float32), b.input(f"{name}_labels", np.float32, slots)
                )
                losses = b.node("Mul", error, error)
            else:
                inputs = b.node("LogSoftmax", logits, axis=1), b.input(f"{name}_labels", np.int32, slots)
                losses = b.cast(
                    b.node("Nll", *inputs, domain=_GRAPHCORE, reduction="None", inputIsLogProbability=1), np.float32
                )
                b.output(
                    f"{name}_predictions",
                    b.cast(b.node("ArgMax", logits, axis=1, keepdims=0), np.int32),
                    slots,
                    np.int32,
                )
            b.output(f"{name}_losses", losses, slots, np.float32)
            return b.node("ReduceSum", b.node("Mul", losses, b.input(f"{name}_weights", np.float32, slots)), keepdims=0)
