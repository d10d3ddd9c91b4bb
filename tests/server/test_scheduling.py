"""The order and the size of the forward passes. Each test queues its jobs before any worker runs."""

import asyncio

import pytest

from briskbert.base.errors import RunError
from briskbert.serve.encoded import Overrides
from briskbert.serve.requests import Request
from briskbert.server.jobs import Job
from briskbert.server.models import Served
from briskbert.server.scheduler import Scheduler

MOST_TOKENS = 96


class Watched:
    """A scheduler whose turns are taken by the test, and the first word of each sequence in each of its passes."""

    def __init__(self, model, patch):
        self.model, self.passes, self._infer = model, [], model.infer
        patch.setattr(model, "infer", self.infer)
        self.served = Served("watched", "watched", self.model)
        self.scheduler = Scheduler([self.served], MOST_TOKENS)
        self.scheduler._wake_one = lambda: None

    def infer(self, batch, session=None):
        words = [self.model.tokenizer.tokens[example.ids[1]] for example in batch.examples]
        if session is None:  # This is a call of `predict`.
            return self._infer(batch)
        assert len(batch.ids) <= MOST_TOKENS
        self.passes.append(words)
        if "x" in words:
            raise RunError("NaN")
        return self._infer(batch, session)

    def submit(self, texts, overrides=None):
        job = Job(self.served, [Request(str(at), (text,)) for at, text in enumerate(texts)], overrides or Overrides())
        self.scheduler.submit(job)
        return job

    async def take_turns(self, most=1000):
        while most and self.scheduler._take_a_turn({self.served: self.model.session}, None):
            most -= 1
        await asyncio.sleep(0)


def run(model, scenario):
    async def main():
        with pytest.MonkeyPatch.context() as patch:
            await scenario(Watched(model, patch))

    asyncio.run(main())


def test_requests_of_one_kind_share_a_pass(loaded):
    async def scenario(watched):
        jobs = [watched.submit([word], Overrides(raw=word == "b")) for word in "abcd"]
        await watched.take_turns()
        assert watched.passes == [["a", "c", "d"], ["b"]]
        assert jobs[3].future.result() == loaded["embedding"].predict(["d"]) and jobs[3].tokens == 3

    run(loaded["embedding"], scenario)


@pytest.mark.parametrize("large", [["a a a"] * 500, ["a " * 5000]], ids=["many texts", "one long text"])
def test_neither_a_large_request_nor_small_ones_starve_the_other(loaded, large):
    async def scenario(watched):
        job = watched.submit(large)
        for _ in range(5):
            small = watched.submit(["b"])
            await watched.take_turns(2)
            assert small.future.done() and not job.future.done()
        assert sum(words[0] == "a" for words in watched.passes) >= 5
        medium = watched.submit(["c c c"] * 30)
        await watched.take_turns(8)
        assert medium.future.done() and not job.future.done()
        await watched.take_turns()
        assert job.future.result() == loaded["tagging"].predict(large)

    run(loaded["tagging"], scenario)


@pytest.mark.parametrize("large", [["a a a"] * 500, ["a " * 5000]], ids=["many texts", "one long text"])
def test_withdrawn_work_is_dropped(loaded, large):
    async def scenario(watched):
        job = watched.submit(large)
        await watched.take_turns(1)
        begun, small = len(watched.passes), watched.submit(["b"])
        watched.scheduler.withdraw(job)
        watched.scheduler.withdraw(small)
        await watched.take_turns()
        assert len(watched.passes) == begun > 0

    run(loaded["tagging"], scenario)


def test_a_fault_fails_only_the_request_that_caused_it(loaded):
    async def scenario(watched):
        before, bad, after = (watched.submit([word]) for word in "axb")
        await watched.take_turns()
        assert watched.passes[0] == ["a", "x", "b"] and isinstance(bad.future.exception(), RunError)
        assert before.future.result() + after.future.result() == loaded["embedding"].predict(["a", "b"])

    run(loaded["embedding"], scenario)


def test_a_client_that_leaves_as_its_turn_begins_harms_no_other(loaded):
    async def scenario(watched):
        gone, other = watched.submit(["a"]), watched.submit(["b"])
        gone.future.cancel()  # The event loop does this at once, and withdraws the job a little later.
        await watched.take_turns()
        watched.scheduler.withdraw(gone)
        assert other.future.result() == loaded["embedding"].predict(["b"])

    run(loaded["embedding"], scenario)
