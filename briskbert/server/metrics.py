"""What /metrics reports. The names are text-embeddings-inference's, so that its dashboards and autoscalers work."""

from prometheus_client import CollectorRegistry, Gauge, Histogram, ProcessCollector

_SECONDS = [0.0005 * 2**power for power in range(18)]
_COUNTS = [2**power for power in range(18)]

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)


def _count(name: str, meaning: str, *labels: str) -> Gauge:
    """The library would put `_total` after a counter's name."""
    return Gauge(name, meaning, labels, registry=REGISTRY)


def _spread(name: str, meaning: str, buckets: list[float] | list[int]) -> Histogram:
    return Histogram(name, meaning, ["model"], registry=REGISTRY, buckets=buckets)


REQUESTS = _count("te_request_count", "Requests to a route that runs a model.")
FAILURES = _count("te_request_failure", "Requests that were refused, or whose client left.", "err")
QUEUE_SIZE = _count("te_queue_size", "Texts that wait for an answer.")
_SUCCESSES = _count("te_request_success", "Requests that were answered.", "model")
_TRUNCATED = _count("te_request_truncated", "Texts that were not read to their end.", "model")
_DURATION = _spread("te_request_duration", "Seconds from a request's last byte to its answer.", _SECONDS)
_QUEUE_DURATION = _spread("te_request_queue_duration", "Seconds until work on a request began.", _SECONDS)
_INPUT_LENGTH = _spread("te_request_input_length", "Tokens that the model read for a request.", _COUNTS)
_BATCH_SIZE = _spread("te_batch_next_size", "Sequences in a forward pass.", _COUNTS)
_BATCH_TOKENS = _spread("te_batch_next_tokens", "Tokens in a forward pass.", _COUNTS)
_BATCH_DURATION = _spread("te_batch_inference_duration", "Seconds that a forward pass took.", _SECONDS)


class ModelMetrics:
    """One model's series. Looking one up by its label takes longer than counting in it."""

    def __init__(self, name: str) -> None:
        self.truncated, self.queue_duration = _TRUNCATED.labels(name), _QUEUE_DURATION.labels(name)
        self._successes = _SUCCESSES.labels(name)
        self._of_request = _DURATION.labels(name), _INPUT_LENGTH.labels(name)
        self._of_pass = _BATCH_DURATION.labels(name), _BATCH_TOKENS.labels(name), _BATCH_SIZE.labels(name)

    def count_request(self, seconds: float, tokens: int) -> None:
        self._successes.inc()
        for histogram, figure in zip(self._of_request, (seconds, tokens), strict=True):
            histogram.observe(figure)

    def count_pass(self, seconds: float, tokens: int, sequences: int) -> None:
        for histogram, figure in zip(self._of_pass, (seconds, tokens, sequences), strict=True):
            histogram.observe(figure)
