"""How long a run is, and which examples each of its steps takes. Any step can be reached without the earlier ones."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial

from briskbert.base.randomness import Stream, generator, random_key
from briskbert.base.rounding import divide_up
from briskbert.data.examples import Array, Dataset, Example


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
