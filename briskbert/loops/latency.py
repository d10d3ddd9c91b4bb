"""Requests outside a plan: the warm-up, and whole answers to texts."""

import time
from collections.abc import Callable, Iterator

from briskbert.backends.session import Session
from briskbert.base.rounding import divide_up
from briskbert.data.examples import Batch, Dataset, collate
from briskbert.data.plan import Plan
from briskbert.data.tokenizer import Tokenizer
from briskbert.tasks.task import Forward, Logits, Request, Task, Texts

_MOST_REQUESTS = 200


def warm_up(session: Session, dataset: Dataset, plan: Plan, requests: int) -> None:
    """Untimed requests, which pay for fresh memory and cold caches."""
    batches = divide_up(plan.examples, plan.update_size)
    for request in range(requests):
        start = request % batches * plan.update_size
        session.infer(
            collate([dataset.example(index, 0) for index in range(start, min(plan.examples, start + plan.update_size))])
        )


def answered(infer: Callable[[Batch], Logits], dataset: Dataset, size: int) -> Iterator[tuple[Batch, Logits]]:
    """A whole set in order, so many examples at a time."""
    indices = range(len(dataset))
    for start in indices[::size]:
        batch = collate([dataset.example(index, 0) for index in indices[start : start + size]])
        yield batch, infer(batch)


def seconds_from_text(task: Task, tokenizer: Tokenizer, forward: Forward, texts: Texts, size: int) -> Iterator[float]:
    """For requests of so many texts from all parts of a set: the time to tokenise, to run the model and to decode."""
    starts = range(0, len(texts), size)
    for start in starts[:: divide_up(len(starts), _MOST_REQUESTS)]:
        requests = [Request(str(row), text) for row, text in enumerate(texts[start : start + size])]
        started = time.perf_counter()
        task.predict(requests, tokenizer, forward, task.usual_top)
        yield time.perf_counter() - started
