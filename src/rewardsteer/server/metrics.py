"""What Prometheus reads."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from rewardsteer.core.result import Result
from rewardsteer.engine.device import Engine
from rewardsteer.methods.registry import METHODS

SECONDS = (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)


class Metrics:
    """The counters and gauges of one server."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.responses = Counter("rewardsteer_responses", "HTTP responses", ["route", "status"], registry=registry)
        self.in_flight = Gauge("rewardsteer_searches_in_flight", "Searches running or waiting", registry=registry)
        self.cancelled = Counter("rewardsteer_disconnects", "Requests whose client left", registry=registry)
        self._answers = Counter(
            "rewardsteer_answers", "Finished searches", ["method", "finish_reason"], registry=registry
        )
        self._tokens = Counter("rewardsteer_tokens", "Tokens, by what became of them", ["kind"], registry=registry)
        self._seconds = Histogram("rewardsteer_search_seconds", "Time of a search", buckets=SECONDS, registry=registry)
        held = Gauge("rewardsteer_cache_slots_held", "Cache slots that live searches hold", registry=registry)
        held.set_function(lambda: sum(tenant.held for tenant in Engine.all_tenants()))
        size = Gauge("rewardsteer_cache_bytes", "Memory of all caches", registry=registry)
        size.set_function(lambda: sum(tenant.pool_bytes for tenant in Engine.all_tenants()))

    def count(self, result: Result) -> None:
        """Record a finished search."""
        name = result.method["name"]
        self._answers.labels(name if name in METHODS else "other", result.finish_reason).inc()
        self._seconds.observe(result.stats.seconds)
        self._tokens.labels("answer").inc(len(result.token_ids))
        for kind in ("policy_computed", "policy_reused", "reward_computed", "reward_reused"):
            self._tokens.labels(kind).inc(getattr(result.stats, kind))
