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
SUCCESSES = _count("te_request_success", "Requests that were answered.", "model")
FAILURES = _count("te_request_failure", "Requests that were refused, or whose client left.", "err")
TRUNCATED = _count("te_request_truncated", "Texts that were not read to their end.", "model")
QUEUE_SIZE = _count("te_queue_size", "Texts that wait for an answer.")
DURATION = _spread("te_request_duration", "Seconds from a request's last byte to its answer.", _SECONDS)
QUEUE_DURATION = _spread("te_request_queue_duration", "Seconds until work on a request began.", _SECONDS)
INPUT_LENGTH = _spread("te_request_input_length", "Tokens that the model read for a request.", _COUNTS)
BATCH_SIZE = _spread("te_batch_next_size", "Sequences in a forward pass.", _COUNTS)
BATCH_TOKENS = _spread("te_batch_next_tokens", "Tokens in a forward pass.", _COUNTS)
BATCH_DURATION = _spread("te_batch_inference_duration", "Seconds that a forward pass took.", _SECONDS)
