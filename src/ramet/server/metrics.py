"""Prometheus metrics. Where vLLM has the same one, only the prefix differs."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from ramet.api.fairness import FairnessStatus
from ramet.api.stats import Stats

_SECONDS = [scale * step for scale in (0.001, 0.01, 0.1, 1, 10, 100) for step in (1, 2, 3, 5, 7.5)]


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self.requests = Counter(
            "ramet:http_requests",
            "Finished HTTP requests. 499 means that the client left.",
            ["route", "status"],
            registry=self._registry,
        )
        self.first_token = self._seconds("time_to_first_token", "From arrival to a first token.")
        self.token_gap = self._seconds("inter_token_latency", "Between a sample's deliveries.")
        self.duration = self._seconds("e2e_request_latency", "Of requests that ran the model.")

    def token_timer(self, arrival: float) -> Callable[[int], None]:
        """For one request. It is called with a sample's index whenever that gains tokens."""
        last_seen: dict[int, float] = {}

        def note(index: int) -> None:
            histogram = self.token_gap if index in last_seen else self.first_token
            histogram.observe((now := time.perf_counter()) - last_seen.get(index, arrival))
            last_seen[index] = now

        return note

    def render(self, stats: Stats, fairness: FairnessStatus, queue_length: int) -> bytes:
        engine = _EngineMetrics(stats, fairness, queue_length)
        return generate_latest(self._registry) + generate_latest(engine)

    def _seconds(self, name: str, meaning: str) -> Histogram:
        buckets = [round(bound, 4) for bound in _SECONDS]
        return Histogram(f"ramet:{name}_seconds", meaning, buckets=buckets, registry=self._registry)


@dataclass
class _EngineMetrics(Collector):
    stats: Stats
    fairness: FairnessStatus
    queue_length: int

    def collect(self) -> Iterator[Metric]:
        stats, fairness = self.stats, self.fairness
        slots = {"free": stats.free_slots, "cached": stats.cached_slots, "held": stats.held_slots}
        for name, value, meaning in (
            ("prompt_tokens", stats.prompt_tokens, "Prompt tokens, counted for each sample."),
            ("prefix_cache_hits", stats.cached_tokens, "Prompt tokens that did not have to run."),
            ("generation_tokens", stats.generated_tokens, "Generated tokens."),
            ("computed_tokens", stats.computed_tokens, "Positions that ran through the model."),
            ("draft_tokens", stats.draft_tokens, "Draft tokens that the model verified."),
            ("accepted_tokens", stats.accepted_tokens, "Draft tokens that the model accepted."),
            ("num_preemptions", stats.preemptions, "Sequences that gave up their cache room."),
            ("steps", stats.steps, "Engine steps."),
        ):
            yield CounterMetricFamily(f"ramet:{name}", meaning, value)
        for name, level, meaning in (
            ("num_requests_running", stats.running_requests, "Sequences that are running."),
            ("num_requests_waiting", stats.waiting_requests, "Sequences that wait to run."),
            ("queue_length", self.queue_length, "Sequences counted against max_queue_length."),
            ("kv_cache_usage_perc", slots["held"] / sum(slots.values()), "Held slots, 0 to 1."),
            ("prefill_compute_share", fairness.effective_prefill_compute_share or 0, "0 if off."),
            ("prefill_backlog_tokens", fairness.local_prefill_backlog_tokens, "Yet to prefill."),
        ):
            yield GaugeMetricFamily(f"ramet:{name}", meaning, level)
        seconds = {"prefill": stats.prefill_seconds, "decode": stats.decode_seconds}
        pressure = {"prefill": fairness.prefill_pressure, "decode": fairness.decode_pressure}
        for kind, name, label, values, meaning in (
            (GaugeMetricFamily, "kv_cache_slots", "state", slots, "Slots of one token each."),
            (CounterMetricFamily, "compute_seconds", "class", seconds, "Device time."),
            (GaugeMetricFamily, "compute_pressure", "class", pressure, "Moves an auto share."),
        ):
            family = kind(f"ramet:{name}", meaning, labels=[label])
            for key, amount in values.items():
                family.add_metric([key], amount)
            yield family
