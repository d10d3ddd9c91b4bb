"""Batches the texts of all clients by tokens, and runs them on worker threads. A free worker never waits for more.

Each worker tokenises a group, runs its pass and decodes it, so one's Python work overlaps another's time in the model.
A lone request gets all of the engine's threads. Under load, the threads are split into lanes that each run a pass of
their own. That is quicker, as a thread which loses its core to the event loop then holds up few others.

Jobs that fit in one pass wait in the order of their arrival. Larger ones take turns, a pass at a time, and the two
queues take turns too. So a small request waits for about one pass of a large one, however large that is.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Sequence
from functools import partial

from briskbert.backends.engine.threads import GROUP_THREADS, PART_TOKENS_PER_THREAD
from briskbert.backends.session import Session
from briskbert.data.examples import Batch, Logits
from briskbert.server.jobs import Group, Job, Outcome, Part
from briskbert.server.models import Served

_GPU_TOKENS = 16384


class Scheduler:
    def __init__(self, models: Sequence[Served], most_tokens: int | None) -> None:
        """`most_tokens` are those of all the passes that run at one time."""
        devices = [served.model.session.description for served in models]
        threads = int(devices[0].get("threads", 1))
        on_engine = all(device["backend"] == "engine" for device in devices)
        self.lanes = max(min(2, threads), threads // GROUP_THREADS) if on_engine else 1
        usual = PART_TOKENS_PER_THREAD * threads if devices[0]["device"] == "cpu" else _GPU_TOKENS
        self.most_tokens = most_tokens or usual
        self._lane_tokens = max(1, self.most_tokens // self.lanes)
        self._lane = threading.Lock() if self.lanes == 1 else contextlib.nullcontext()  # Two workers share a lone one.
        self._lock, self._busy = threading.Lock(), 0
        # Each idle worker waits for a lock of its own. The last to have worked is woken first, as its caches are warm.
        self._idle: list[threading.Lock] = []
        self._small, self._large = deque[Job](), deque[Job]()
        self._queues = [self._small, self._large]  # The one whose turn it is comes first.
        self.workers = max(2, self.lanes)
        for number in range(self.workers):
            share = (threads + number % self.lanes) // self.lanes
            sessions = {served: served.model.session.with_threads(share) for served in models}
            threading.Thread(target=self._work, args=[sessions], name=f"worker {number}", daemon=True).start()

    def submit(self, job: Job) -> None:
        with self._lock:
            self._enqueue(job, self._small if job.tokens_waiting <= self._lane_tokens else self._large)
            self._wake_one()

    def withdraw(self, job: Job) -> None:
        """Drops the work of one that is no longer wanted, and frees its texts."""
        job.future.cancel()
        with self._lock:
            job.is_withdrawn = True
            if job.is_queued:
                job.is_queued = False
                (self._small if job in self._small else self._large).remove(job)
            job.paused.clear()

    def _enqueue(self, job: Job, queue: deque[Job]) -> None:
        if job.has_work and not job.is_queued:
            job.is_queued = True
            queue.append(job)

    def _wake_one(self) -> None:
        if self._idle:
            self._idle.pop().release()

    def _work(self, sessions: dict[Served, Session]) -> None:
        alarm = threading.Lock()
        while alarm.acquire():
            while self._take_a_turn(sessions, alarm):
                pass

    def _take_a_turn(self, sessions: dict[Served, Session], alarm: threading.Lock) -> bool:
        """If there is nothing to do, it sets the alarm and returns False."""
        with self._lock:
            if (group := self._next_group()) is None:
                self._idle.append(alarm)
                return False
            is_alone = not (self._busy or self._small or self._large)
            self._busy += 1
            if self._small or self._large:
                self._wake_one()
        outcomes = self._run(group, group.served.model.session if is_alone else sessions[group.served])
        job = group.parts[0].job
        with self._lock:
            self._busy -= 1
            if not outcomes and not job.is_withdrawn:
                job.paused.append(group)
                self._enqueue(job, self._large)
        if outcomes and not (loop := job.future.get_loop()).is_closed():
            loop.call_soon_threadsafe(_deliver, outcomes)
        return True

    def _next_group(self) -> Group | None:
        for _ in self._queues:
            queue = self._queues[0]
            self._queues.reverse()
            if queue:
                return self._group_from(queue)
        return None

    def _group_from(self, queue: deque[Job]) -> Group:
        """The first job's next texts, and as many others of their kind as fit."""
        first, tokens = queue[0], self._lane_tokens
        if first.paused:
            group, served = first.paused.popleft(), [first]
        else:
            if not self._busy and sum(job.tokens_waiting for job in (*self._small, *self._large)) <= self.most_tokens:
                tokens = self.most_tokens
            kind, room, parts = first.kind, tokens, list[Part]()
            for job in queue:
                if not job.paused and job.kind == kind:
                    part = job.take(room, at_least_one=not parts)
                    if not part.estimated_tokens:
                        break
                    if not part.rows.start:
                        job.served.metrics.queue_duration.observe(time.perf_counter() - job.arrived)
                    parts.append(part)
                    room -= part.estimated_tokens
            group, served = Group(parts, tokens), [part.job for part in parts]
        for job in served:
            queue.remove(job)
            job.is_queued = False
            if job.taken < len(job.requests) and queue is self._small:  # It keeps its place for the rest.
                job.is_queued = True
                queue.appendleft(job)
            self._enqueue(job, queue)
        return group

    def _run(self, group: Group, session: Session) -> list[Outcome]:
        """Gives no outcome if a long text has passes left. A fault is the outcome of the job that caused it alone."""
        try:
            infer = partial(self._infer, group.served, session)
            while not (outcomes := group.advance(infer)) and not group.is_one_long_text:
                pass
            return outcomes
        except Exception as error:
            if len(group.parts) == 1:
                return [Outcome(group.parts[0], error)]
            return [outcome for part in group.parts for outcome in self._run(Group([part], group.pass_tokens), session)]

    def _infer(self, served: Served, session: Session, batch: Batch) -> Logits:
        with self._lane:
            started = time.perf_counter()
            logits = served.model.infer(batch, session)
        served.metrics.count_pass(time.perf_counter() - started, len(batch.ids), len(batch.examples))
        return logits


def _deliver(outcomes: Sequence[Outcome]) -> None:
    for part, answers, tokens in outcomes:
        part.job.receive(part.rows, answers, tokens)
