"""The warm-up before timed requests."""

from briskbert.backends.session import Session
from briskbert.base.rounding import divide_up
from briskbert.data.examples import Dataset, collate
from briskbert.data.plan import Plan


def warm_up(session: Session, dataset: Dataset, plan: Plan, requests: int) -> None:
    """Untimed requests, which pay for fresh memory and cold caches."""
    batches = divide_up(plan.examples, plan.update_size)
    for request in range(requests):
        start = request % batches * plan.update_size
        session.infer(
            collate([dataset.example(index, 0) for index in range(start, min(plan.examples, start + plan.update_size))])
        )
