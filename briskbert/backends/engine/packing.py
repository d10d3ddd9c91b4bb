"""A model's weights, laid out once as the engine reads them."""

import contextlib
import mmap
from ctypes import c_int64
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from briskbert.base.rounding import round_up
from briskbert.config.sections import ACTIVATIONS
from briskbert.model.weights import Weights, rounded_weight
from briskbert.ops import abi
from briskbert.ops.library import Library
from briskbert.ops.quantization import round_table
from briskbert.ops.rotary import rotary_angles
from briskbert.spec.embedding import POOLINGS
from briskbert.spec.heads import TANH, Dense, Output, Rows, TiedDecoder, UnitLength
from briskbert.spec.model import ModelSpec
from briskbert.spec.tensors import FINAL_NORM, POSITION_TABLE, PROJECTION, SEGMENT_TABLE, WORD_TABLE

_ARENA_BYTES = 64 * 2**20
_HEAD_ACTIVATIONS = {None: -1, TANH: -2} | {name: number for number, name in enumerate(ACTIVATIONS)}


def attends_in_bf16(kernels: Library, spec: ModelSpec) -> bool:
    """In an engine of a narrow type. Quantisation-aware training imitates attention in fp32."""
    return kernels.has_dot(torch.bfloat16) and not spec.quantization_aware and spec.head_size % 2 == 0


class _Arena:
    """Tensors end to end in the order of their use, on huge pages: a request reads all of them once."""

    def __init__(self) -> None:
        self._blocks: list[Tensor] = []
        self._free = torch.empty(0, dtype=torch.uint8)

    def add(self, tensor: Tensor) -> int:
        """The address of a copy of this tensor."""
        size = round_up(tensor.nbytes, 64)
        if size > len(self._free):
            pages = mmap.mmap(-1, max(size, _ARENA_BYTES), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # not Linux, or no huge pages
                pages.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(pages, dtype=torch.uint8)
            self._blocks.append(self._free)
        space, self._free = self._free[:size], self._free[size:]
        space[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        return space.data_ptr()


class PackedModel:
    """`structure` is valid for as long as this object lives."""

    def __init__(self, kernels: Library, spec: ModelSpec, weights: Weights, dtype: str, hardware_dot: bool) -> None:
        width = c_int64()
        kernels.panel_width(width)
        self._panel = width.value
        self._arena, self._weights, self._hardware_dot = _Arena(), weights, hardware_dot
        self._spec = spec
        layers = (abi.Layer * spec.num_layers)(*(self._layer(layer, dtype) for layer in range(spec.num_layers)))
        outputs = [self._output(spec, output) for output in spec.head.outputs]
        inner_steps = [step for output in spec.head.outputs for step in spec.steps(output)[:-1]]
        poolings = [POOLINGS.index(pooling) for pooling in spec.pooling if spec.pools]
        widths = [step.outputs for step in inner_steps if isinstance(step, Dense)]
        self.structure = abi.Model(
            hidden=spec.hidden_size,
            embedding_width=spec.embedding_width,
            widest=max(spec.hidden_size * len(spec.pooling), spec.embedding_width, *widths),
            heads=spec.attention_heads,
            layer_count=spec.num_layers,
            output_count=len(outputs),
            word_rows=spec.vocab_length,
            longest=spec.max_positional_length,
            segment_rows=max(1, spec.segment_types),
            padding_id=spec.first_position - 1,
            pre_norm=spec.pre_norm,
            attends_in_bf16=hardware_dot and attends_in_bf16(kernels, spec),
            activation=ACTIVATIONS.index(spec.activation_type),
            leak=spec.relu_leak,
            eps=spec.layer_norm_eps,
            **self._word_table(dtype),
            positions=self._optional(POSITION_TABLE),
            segments=self._optional(SEGMENT_TABLE),
            embedding_norm=self._norm("embeddings.norm"),
            projection=self._dense(PROJECTION) if f"{PROJECTION}.weight" in weights else abi.Dense(),
            layers=layers,
            outputs=(abi.HeadOutput * len(outputs))(*outputs),
            pooling_count=len(poolings),
            poolings=(c_int64 * len(poolings))(*poolings),
        )
        self._weights = {}

    def _word_table(self, dtype: str) -> dict[str, int]:
        table = self._weights[WORD_TABLE]
        if dtype != "INT8" or not self._spec.rounds_word_table:
            return {"words": self._arena.add(table)}
        integers, steps = round_table(table)
        return {"words": self._arena.add((integers + 128).to(torch.uint8)), "word_steps": self._arena.add(steps)}

    def _output(self, spec: ModelSpec, output: Output) -> Any:
        steps = []
        for step in spec.steps(output):
            if isinstance(step, Dense):
                norm = self._norm(step.norm) if step.norm else abi.Norm()
                steps.append(abi.HeadStep(self._dense(step.name), _HEAD_ACTIVATIONS[step.activation], norm))
            elif isinstance(step, TiedDecoder):
                decoder = self._pack(self._weights[WORD_TABLE], self._weights[step.bias] if step.bias else None)
                steps.append(abi.HeadStep(decoder, _HEAD_ACTIVATIONS[None]))
        shape = list(Rows).index(output.rows), len(steps), spec.width_of(output), UnitLength() in spec.steps(output)
        return abi.HeadOutput(*shape, (abi.HeadStep * len(steps))(*steps))

    def _layer(self, layer: int, dtype: str) -> Any:
        spec, name = self._spec, f"layers.{layer}"
        norms = f"{name}.attention_norm", f"{name}.ff_norm"
        if spec.pre_norm:
            norms = (
                f"{name}.ff_norm",
                f"layers.{layer + 1}.attention_norm" if layer + 1 < spec.num_layers else FINAL_NORM,
            )
        window, theta = spec.window(layer), spec.theta(layer)
        return abi.Layer(
            self._dense(f"{name}.qkv", dtype),
            self._dense(f"{name}.attention_out", dtype),
            self._dense(f"{name}.ff_in", dtype, spec.gated),
            self._dense(f"{name}.ff_out", dtype),
            *map(self._norm, norms),
            window=-1 if window is None else window,
            angles=rotary_angles(theta, spec.head_size, spec.max_positional_length).data_ptr() if theta else None,
        )

    def _optional(self, name: str) -> int | None:
        return self._arena.add(self._weights[name]) if name in self._weights else None

    def _norm(self, module: str) -> Any:
        return abi.Norm(self._arena.add(self._weights[f"{module}.weight"]), self._optional(f"{module}.bias"))

    def _dense(self, module: str, dtype: str = "FLOAT", gated: bool = False) -> Any:
        weight, bias = self._weights[f"{module}.weight"], self._weights.get(f"{module}.bias")
        in_order = self._halves_in_turn if gated else lambda rows: rows
        bias = None if bias is None else in_order(bias)
        if dtype == "INT8":
            rounded = rounded_weight(self._spec, self._weights, module)
            integers = in_order(rounded.integers)
            dense = self._pack(integers.to(torch.int8), bias)
            dense.input_factors = self._arena.add(rounded.input_factors) if (rounded.input_factors != 1).any() else None
            dense.rotates = self._spec.rotates_for_int8
            dense.steps, dense.weight_sums = self._by_output(in_order(rounded.steps)), self._by_output(integers.sum(1))
        else:
            dense = self._pack(in_order(weight.bfloat16() if dtype == "BFLOAT16" else weight), bias)
        dense.gated, dense.outputs = gated, len(weight) // 2 if gated else len(weight)
        return dense

    def _halves_in_turn(self, rows: Tensor) -> Tensor:
        """A gated layer's outputs, so that each panel has some of the first half and their partners of the second."""
        halves, width = rows.reshape(2, len(rows) // 2, -1), self._panel // 2
        panels = pad(halves, (0, 0, 0, -halves.shape[1] % width)).unflatten(1, (-1, width)).transpose(0, 1)
        return panels.reshape(-1, *rows.shape[1:])

    def _by_output(self, vector: Tensor) -> int:
        return self._arena.add(pad(vector, (0, -len(vector) % self._panel)))

    def _pack(self, weight: Tensor, bias: Tensor | None) -> Any:
        outputs, inputs = weight.shape
        in_a_word = 4 // weight.itemsize
        words = pad(weight, (0, -inputs % in_a_word, 0, -outputs % self._panel)).view(torch.int32)
        panels = words.unflatten(0, (-1, self._panel)).mT
        bias_address = self._by_output(torch.zeros(outputs) if bias is None else bias)
        hardware_dot = self._hardware_dot and in_a_word > 1
        return abi.Dense(inputs, outputs, in_a_word, hardware_dot, packed=self._arena.add(panels), bias=bias_address)
