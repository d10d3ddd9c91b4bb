"""How long a run is, and which examples each of its steps takes. Any step can be reached without the earlier ones."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from briskbert.base.randomness import Stream, generator, random_key
from briskbert.config.options import Options
from briskbert.data.examples import Array, Dataset, Example

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """Steps count from 0. No step spans two epochs."""

    examples: int
    update_size: int
    updates_per_step: int
    steps_per_epoch: int
    steps: int
    seed: int = 0
    shuffle: bool = False
    dropout_seed: int | None = None  # if it is not `seed`

    @classmethod
    def for_training(cls, options: Options, examples: int) -> "Plan":
        step_size = options.update_size * options.run.batches_per_step
        whole, remainder = divmod(examples, step_size)
        keep = options.data.no_drop_remainder or not whole
        if remainder and not options.data.no_drop_remainder:
            log.warning(
                f"A step takes {step_size:,} examples but there are {examples:,}, so an epoch is one smaller step."
                if keep
                else f"Each epoch leaves out the last {remainder:,} of {examples:,} examples; "
                "--no-drop-remainder keeps them."
            )
        steps_per_epoch = whole + bool(remainder and keep)
        steps = options.run.training_steps or options.run.epochs * steps_per_epoch
        run = options.run
        return cls(
            examples, options.update_size, run.batches_per_step, steps_per_epoch, steps, run.seed, options.data.shuffle
        )

    @classmethod
    def for_inference(cls, options: Options, examples: int, passes: int = 1) -> "Plan":
        """Every example, in order."""
        steps_per_epoch = -(-examples // (options.update_size * options.run.batches_per_step))
        return cls(
            examples, options.update_size, options.run.batches_per_step, steps_per_epoch, passes * steps_per_epoch
        )

    @property
    def step_size(self) -> int:
        return self.update_size * self.updates_per_step

    @property
    def epochs(self) -> int:
        return -(-self.steps // self.steps_per_epoch)

    def examples_before(self, step: int) -> int:
        epochs, steps = divmod(step, self.steps_per_epoch)
        return epochs * min(self.examples, self.steps_per_epoch * self.step_size) + steps * self.step_size

    def updates_before(self, step: int) -> int:
        epochs, steps = divmod(step, self.steps_per_epoch)
        per_epoch = -(-self.examples_before(self.steps_per_epoch) // self.update_size)
        return epochs * per_epoch + steps * self.updates_per_step

    @property
    def passes(self) -> float:
        return self.examples_before(self.steps) / self.examples

    def updates(self, dataset: Dataset, step: int, share: Callable[[int], slice] = slice) -> Iterator[list[Example]]:
        """The examples of each of a step's updates, or a share of each, made when they are asked for."""
        dropout_seed = self.seed if self.dropout_seed is None else self.dropout_seed
        epoch, place = divmod(step, self.steps_per_epoch)
        end = min(self.examples, (place + 1) * self.step_size)
        for start in range(place * self.step_size, end, self.update_size):
            indices = np.arange(start, min(start + self.update_size, end))
            indices = indices[share(len(indices))]
            if self.shuffle:
                indices = _order(self.seed, epoch, self.examples)[indices]
            examples = [dataset.example(index, epoch) for index in indices.tolist()]
            for example, index in zip(examples, indices.tolist(), strict=True):
                example.key = random_key(dropout_seed, Stream.DROPOUT, epoch, index)
            yield examples


@lru_cache(maxsize=1)
def _order(seed: int, epoch: int, examples: int) -> Array:
    return generator(seed, Stream.ORDER, epoch).permutation(examples)
