"""How long a run is, and which examples each of its steps takes. Any step can be reached without the earlier ones."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial

from briskbert.base.randomness import Stream, generator, random_key
from briskbert.base.rounding import divide_up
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
        steps_per_epoch = divide_up(examples, options.update_size * options.run.batches_per_step)
        return cls(
            examples, options.update_size, options.run.batches_per_step, steps_per_epoch, passes * steps_per_epoch
        )

    @property
    def step_size(self) -> int:
        return self.update_size * self.updates_per_step

    @property
    def epochs(self) -> int:
        return divide_up(self.steps, self.steps_per_epoch)

    def examples_before(self, step: int) -> int:
        epochs, steps = divmod(step, self.steps_per_epoch)
        return epochs * min(self.examples, self.steps_per_epoch * self.step_size) + steps * self.step_size

    def updates_before(self, step: int) -> int:
        epochs, steps = divmod(step, self.steps_per_epoch)
        per_epoch = divide_up(self.examples_before(self.steps_per_epoch), self.update_size)
        return epochs * per_epoch + steps * self.updates_per_step

    @property
    def passes(self) -> float:
        return self.examples_before(self.steps) / self.examples

    def updates(self, dataset: Dataset, step: int) -> Iterator[list[Example]]:
        """The examples of each of a step's updates, made when they are asked for."""
        return (make() for make in self.makers(dataset, step, lambda size: slice(0, size)))

    def makers(self, dataset: Dataset, step: int, share: Callable[[int], slice]) -> list[Callable[[], list[Example]]]:
        """For each of a step's updates, the call that makes its share."""
        epoch, place = divmod(step, self.steps_per_epoch)
        places = range(place * self.step_size, min(self.examples, (place + 1) * self.step_size))
        updates = (places[start : start + self.update_size] for start in range(0, len(places), self.update_size))
        return [partial(self._examples, dataset, epoch, update[share(len(update))]) for update in updates]

    def _examples(self, dataset: Dataset, epoch: int, places: range) -> list[Example]:
        dropout_seed = self.seed if self.dropout_seed is None else self.dropout_seed
        shuffled = _order(self.seed, epoch, self.examples)[places.start : places.stop] if self.shuffle else None
        indices = places if shuffled is None else shuffled.tolist()
        examples = [dataset.example(index, epoch) for index in indices]
        for example, index in zip(examples, indices, strict=True):
            example.key = random_key(dropout_seed, Stream.DROPOUT, epoch, index)
        return examples


@lru_cache(maxsize=1)
def _order(seed: int, epoch: int, examples: int) -> Array:
    return generator(seed, Stream.ORDER, epoch).permutation(examples)
