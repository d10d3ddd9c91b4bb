"""A model's weights, laid out once as the engine reads them. The structures mirror dense.h and engine.cpp."""

import contextlib
import mmap
from ctypes import c_int64
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from briskbert.base.rounding import round_up
from briskbert.config.bert_config import BertConfig, Head
from briskbert.config.sections import ACTIVATIONS
from briskbert.model.weights import POSITION_TABLE, WORD_TABLE, Weights, rounded_weight
from briskbert.ops import abi
from briskbert.ops.library import Library

_ARENA_BYTES = 64 * 2**20
_PRODUCTS = ("qkv", "attention_out", "ff_in", "ff_out")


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

    def __init__(self, kernels: Library, config: BertConfig, weights: Weights, dtype: str, hardware_dot: bool) -> None:
        width = c_int64()
        kernels.panel_width(width)
        self._panel = width.value
        self._arena, self._weights, self._hardware_dot = _Arena(), weights, hardware_dot
        layers = (abi.Layer * config.num_layers)(*(self._layer(f"layers.{i}", dtype) for i in range(config.num_layers)))
        self.structure = model = abi.Model(
            config.hidden_size,
            config.attention_heads,
            config.num_layers,
            config.vocab_length,
            config.max_positional_length,
            config.segment_types,
            ACTIVATIONS.index(config.activation_type),
            config.leak,
            config.layer_norm_eps,
            *(self._arena.add(weights[name]) for name in (WORD_TABLE, POSITION_TABLE, "embeddings.segment")),
            self._norm("embeddings.norm"),
            layers,
        )
        if config.predicts_words:
            model.decoder = self._pack(weights[WORD_TABLE], weights.get("mlm.bias"))
            if not config.no_cls_layer:
                model.transform, model.transform_norm = self._dense("mlm.transform"), self._norm("mlm.norm")
        if config.pools:
            model.pooler = self._dense("pooler")
            model.classifier = self._dense("nsp" if config.head == Head.PRETRAINING else "classifier")
        if config.head == Head.SPAN:
            model.span = self._dense("span")
        self._weights = {}

    def _layer(self, name: str, dtype: str) -> Any:
        products = (self._dense(f"{name}.{part}", dtype) for part in _PRODUCTS)
        return abi.Layer(*products, self._norm(f"{name}.attention_norm"), self._norm(f"{name}.ff_norm"))

    def _norm(self, module: str) -> Any:
        return abi.Norm(*(self._arena.add(self._weights[f"{module}.{kind}"]) for kind in ("weight", "bias")))

    def _dense(self, module: str, dtype: str = "FLOAT") -> Any:
        weight, bias = self._weights[f"{module}.weight"], self._weights.get(f"{module}.bias")
        if dtype != "INT8":
            return self._pack(weight.bfloat16() if dtype == "BFLOAT16" else weight, bias)
        rounded = rounded_weight(self._weights, module)
        dense = self._pack(rounded.integers.to(torch.int8), bias)
        dense.input_factors = self._arena.add(rounded.input_factors)
        dense.steps, dense.weight_sums = self._by_output(rounded.steps), self._by_output(rounded.integers.sum(1))
        return dense

    def _by_output(self, vector: Tensor) -> int:
        return self._arena.add(pad(vector, (0, -len(vector) % self._panel)))

    def _pack(self, weight: Tensor, bias: Tensor | None) -> Any:
        outputs, inputs = weight.shape
        in_a_word = 4 // weight.itemsize
        words = pad(weight, (0, -inputs % in_a_word, 0, -outputs % self._panel)).view(torch.int32)
        panels = words.unflatten(0, (-1, self._panel)).mT
        bias_address = self._by_output(torch.zeros(outputs) if bias is None else bias)
        return abi.Dense(
            inputs, outputs, in_a_word, self._hardware_dot and in_a_word > 1, self._arena.add(panels), bias_address
        )
