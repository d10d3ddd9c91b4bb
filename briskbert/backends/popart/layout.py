"""The fixed shapes and the placement of one compiled program, and the checks that come before compiling."""

import itertools
from dataclasses import dataclass
from functools import cached_property

from briskbert.base.errors import InputError
from briskbert.config.bert_config import BertConfig
from briskbert.config.options import Options
from briskbert.config.placement import Place, Placement


@dataclass(frozen=True)
class Layout:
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
        own, config, kind = self.options.placement, self.config, module.rpartition(".")[2]
        phased = self.placement.mode == "PHASED"
        mode = "reducing_dim" if kind in ("attention_out", "ff_out") else "output_channels"
        if kind == "decoder":
            vocabulary_steps = own.embedding_serialization_vocab_steps if phased else 1
            return mode, vocabulary_steps if vocabulary_steps > 1 else own.projection_serialization_steps
        splits = {"qkv": own.num_attention_splits, "attention_out": own.num_attention_splits}
        splits |= {"ff_in": own.num_ffwd_splits, "ff_out": own.num_ffwd_splits}
        if phased and splits.get(kind, 1) > 1:
            return mode, splits[kind]
        squares = max(
            parts for parts in range(1, max(1, config.ff_size // config.hidden_size) + 1) if config.ff_size % parts == 0
        )
        return mode, {"qkv": 3, "ff_in": squares, "ff_out": squares}.get(kind, 1) if own.split_linear_layers else 1

    def check(self) -> None:
        own, run, config = self.options.placement, self.options.run, self.config
        if own.available_ipus and self.ipus > own.available_ipus:
            self._refuse_ipu_count(own.available_ipus)
        if self.placement.mode == "PIPELINE" and self.placement.ipus < 2:
            raise InputError("A pipeline needs 2 IPUs or more, but every layer is on IPU 0. Use --encoder-start-ipu 1.")
        filled, flag = (
            (self.accumulation, "gradient-accumulation-factor")
            if self.accumulation > 1
            else (self.batches, "batches-per-step")
        )
        if filled < self.pipeline_depth:
            if self.training and self.batches == 1:
                flag = "gradient-accumulation-factor"
            raise InputError(
                f"A pipeline of {self.placement.forward_stages} stages needs {self.pipeline_depth} micro-batches to "
                "fill, "
                f"but has {filled}. Use --{flag} {self.pipeline_depth} or more."
            )
        factors = [("batch-serialize", own.batch_serialize or 1, run.batch_size, "the batch size")]
        factors.append(
            ("num-attention-splits", own.num_attention_splits, config.attention_heads, "the number of heads")
        )
        factors.append(("num-ffwd-splits", own.num_ffwd_splits, config.ff_size, "the feed-forward size"))
        factors = factors if self.placement.mode == "PHASED" else []
        if config.predicts_words:
            steps = self.slices("decoder")[1]
            flag = (
                "projection-serialization-steps"
                if steps == own.projection_serialization_steps
                else "embedding-serialization-vocab-steps"
            )
            factors.append((flag, steps, config.vocab_length, "the word table's rows"))
        for flag, factor, size, what in factors:
            if size % factor:
                nearest = min((f for f in range(1, size + 1) if size % f == 0), key=lambda f: (abs(f - factor), -f))
                raise InputError(f"--{flag} {factor} does not divide {what}, {size:,}. Use --{flag} {nearest}.")

    def _refuse_ipu_count(self, available: int) -> None:
        own, replicas = self.options.placement, self.options.run.replication_factor
        each = (1 << available.bit_length() - 1) // replicas
        start = min(own.encoder_start_ipu, each - 1)
        if each < 1 + (self.placement.mode != "DEFAULT"):
            remedy = "--replication-factor 1" if replicas > 1 else "--execution-mode DEFAULT"
        else:
            remedy = f"--encoder-start-ipu {start} --layers-per-ipu {-(-self.config.num_layers // (each - start))}"
        raise InputError(f"The placement needs {self.ipus} IPUs, but --available-ipus is {available}. Use {remedy}.")

    def describe(self) -> list[str]:
        placement = self.placement
        parts: list[tuple[Place, str]] = [(placement.words, "word lookup"), (placement.embeddings, "embeddings")]
        for index, (attention, feed_forward) in enumerate(placement.layers):
            halves = [(attention, f"attention {index}"), (feed_forward, f"feed-forward {index}")]
            parts += [(attention, f"layer {index}")] if attention == feed_forward else halves
        parts += [(placement.head, "head")] + [(placement.decoder, "decoder")] * self.config.predicts_words
        unit = {"PIPELINE": "stage", "PHASED": "phase"}.get(placement.mode)
        lines = [
            f"Placement for {'training' if self.training else 'inference'}: {placement.mode} on {self.ipus} IPUs, "
            f"{placement.ipus} for each of {self.options.run.replication_factor} replicas. "
            f"A micro-batch is {self.rows} x "
            f"{self.length} tokens, with accumulation {self.accumulation}."
        ]
        for place, named in itertools.groupby(parts, key=lambda part: part[0]):
            lines.append(
                f"  IPU {place.ipu}{f', {unit} {place.stage}' if unit else ''}: {', '.join(name for _, name in named)}"
            )
        return lines
