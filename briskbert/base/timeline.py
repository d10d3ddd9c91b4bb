"""What the process is busy with, for --profile. Marking a change costs nothing unless a timeline is recording."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_MOST_SPANS = 100_000  # of a trace; the totals go on
_recording: "Timeline | None" = None


class Timeline:
    def __init__(self, wait_for_device: Callable[[], None]) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.spans: list[tuple[str, float, float]] = []  # activity, start and length, in seconds
        self._wait_for_device = wait_for_device
        self._activity, self._since = "other", time.perf_counter()

    def begin_activity(self, activity: str) -> None:
        self._wait_for_device()
        now = time.perf_counter()
        self.seconds[self._activity] += now - self._since
        if len(self.spans) < _MOST_SPANS:
            self.spans.append((self._activity, self._since, now - self._since))
        self._activity, self._since = activity, now

    @contextmanager
    def recording(self) -> Iterator[None]:
        global _recording
        _recording, self._since = self, time.perf_counter()
        try:
            yield
            self.begin_activity("other")
        finally:
            _recording = None


def begin_activity(activity: str) -> None:
    """The time from now to the next call belongs to this activity."""
    if _recording:
        _recording.begin_activity(activity)
