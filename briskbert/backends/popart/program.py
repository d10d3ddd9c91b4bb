"""The fixed shapes and the placement of one compiled program."""

from dataclasses import dataclass
from functools import cached_property

from briskbert.config.bert_config import BertConfig
from briskbert.config.options import Options
from briskbert.config.placement import Placement

CHIPS = {"ipu1": (1216, 262_144), "ipu2": (1472, 638_976), "ipu21": (1472, 638_976)}  # tiles, and the bytes of each


@dataclass(frozen=True)
class Program:
    options: Options
    config: BertConfig
    training: bool
    batches: int  # updates, or inference batches, in one run of the program
    accumulation: int = 1

    @cached_property
    def placement(self) -> Placement:
        return Placement.of(self.options.placement, self.config, self.training)

    @property
    def rows(self) -> int:
        """Of a micro-batch."""
        return self.options.run.batch_size

    @property
    def length(self) -> int:
        return self.options.data.sequence_length

    @property
    def pack(self) -> int:
        """Most sequences in a row. Inference gives each its own, as a request is a fixed number of them."""
        return self.options.placement.max_sequences_per_pack if self.training else 1

    @property
    def mask_slots(self) -> int:
        """Of a row. Each further sequence may round its share up by one."""
        return self.options.mask_tokens + self.pack - 1

    @property
    def micro_batches(self) -> int:
        """Of one update."""
        return self.accumulation * self.options.run.replication_factor

    @property
    def ipus(self) -> int:
        """Devices come in powers of two."""
        return 1 << (self.placement.ipus * self.options.run.replication_factor - 1).bit_length()

    @property
    def pipeline_depth(self) -> int:
        """The micro-batches that fill the pipeline. Training has a backward stage for each forward one but the last."""
        stages = self.placement.forward_stages
        return 1 if self.placement.mode != "PIPELINE" else 2 * stages - 1 if self.training else stages

    def slices(self, module: str) -> tuple[str, int]:
        """How a product is serialised: along which dimension, and in how many parts."""
        asked, config, kind = self.options.placement, self.config, module.rpartition(".")[2]
        phased = self.placement.mode == "PHASED"
        mode = "reducing_dim" if kind in ("attention_out", "ff_out") else "output_channels"
        if kind == "decoder":
            vocabulary_steps = asked.embedding_serialization_vocab_steps if phased else 1
            return mode, vocabulary_steps if vocabulary_steps > 1 else asked.projection_serialization_steps
        splits = {"qkv": asked.num_attention_splits, "attention_out": asked.num_attention_splits}
        splits |= {"ff_in": asked.num_ffwd_splits, "ff_out": asked.num_ffwd_splits}
        if phased and splits.get(kind, 1) > 1:
            return mode, splits[kind]
        squares = max(
            parts for parts in range(1, max(1, config.ff_size // config.hidden_size) + 1) if config.ff_size % parts == 0
        )
        return mode, {"qkv": 3, "ff_in": squares, "ff_out": squares}.get(kind, 1) if asked.split_linear_layers else 1

    @property
    def chip(self) -> tuple[int, int]:
        return CHIPS.get(self.options.popart.ipu_model_version or "ipu2", CHIPS["ipu2"])

    @property
    def matmul_share(self) -> float:
        """Of a tile's memory. 2020's presets state theirs in the bytes of the first chip's smaller tiles."""
        _, tile_bytes = CHIPS["ipu1"] if self.options.as_in_2020 else self.chip
        return min(1.0, self.options.placement.max_matmul_memory / tile_bytes)

    @property
    def half(self) -> bool:
        return self.options.hardware.dtype != "FLOAT"
