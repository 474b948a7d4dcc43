"""What /metrics tells Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from qdequant.models.completion import Completion
from qdequant.models.engine.state import PAGE_SIZE
from qdequant.models.model import Model
from qdequant.server.allowance import Allowance

_SECONDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 60, 120, 300)


class Metrics:
    def __init__(self, model: Model, places: Allowance) -> None:
        self._model, self._places = model, places
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(self)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"qdequant_{name}", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"qdequant_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        self.requests = counter("requests", "Requests with a body that have ended.", "path", "status")
        self._prompt_tokens = counter("prompt_tokens", "Tokens of the prompts of answered requests.")
        self._cached_tokens = counter("cached_tokens", "Those of them that came from the prefix cache.")
        self._generated_tokens = counter("generated_tokens", "Tokens of the replies of answered requests.")
        self._drafted_tokens = counter("drafted_tokens", "Drafts that were verified for those replies.")
        self._accepted_tokens = counter("accepted_tokens", "Those of them that were accepted.")
        self._first_token = seconds("time_to_first_token", "From an answered request's arrival to its first token.")
        self._duration = seconds("request_duration", "From an answered request's arrival to its last token.")

    def add_answer(self, completions: list[Completion], per_prompt: int, first_token: float, duration: float) -> None:
        self._prompt_tokens.inc(sum(completion.prompt_tokens for completion in completions[::per_prompt]))
        self._cached_tokens.inc(sum(completion.cached_tokens for completion in completions[::per_prompt]))
        self._generated_tokens.inc(sum(len(completion.tokens) for completion in completions))
        self._drafted_tokens.inc(sum(completion.drafted_tokens for completion in completions))
        self._accepted_tokens.inc(sum(completion.accepted_tokens for completion in completions))
        self._first_token.observe(first_token)
        self._duration.observe(duration)

    def collect(self) -> Iterator[Metric]:
        stats = self._model.stats
        gauges = [
            ("sequences_running", "Sequences that have a slot.", stats.running),
            ("sequences_waiting", "Sequences that wait for a slot or for pages.", stats.waiting),
            ("sequences_admitted", "Sequences of all the requests under way, at any stage.", self._places.taken),
            ("cache_used_tokens", "Positions in the pages of running sequences.", stats.used_pages * PAGE_SIZE),
            ("cache_kept_tokens", "Positions in the pages that only keep prefixes.", stats.cached_pages * PAGE_SIZE),
            ("cache_size_tokens", "Positions in all pages.", stats.total_pages * PAGE_SIZE),
        ]
        for name, meaning, value in gauges:
            yield GaugeMetricFamily(f"qdequant_{name}", meaning, value)
        yield CounterMetricFamily("qdequant_preemptions", "Times that a sequence lost its pages.", stats.preemptions)
        yield CounterMetricFamily("qdequant_expert_hits", "Experts that decoding found on the GPU.", stats.expert_hits)
        yield CounterMetricFamily("qdequant_expert_misses", "Experts that decoding lacked.", stats.expert_misses)
