"""The metrics that the supervisor records. Without one, the single worker records them."""

from prometheus_client import CollectorRegistry, Counter, Gauge


class SupervisorMetrics:
    def __init__(self, registry: CollectorRegistry | None = None) -> None:
        reloads = Counter("mixserve_reloads", "Reloads by outcome.", ["outcome"], registry=registry)
        self._success_counter = reloads.labels("succeeded")
        self._failure_counter = reloads.labels("failed")
        self._last_reload_successful = Gauge(
            "mixserve_last_reload_successful",
            "0 if the last reload failed, so the files on disk differ from those being served.",
            multiprocess_mode="livemin",
            registry=registry,
        )
        self._last_reload_successful.set(1)
        self.engine_restarts = Counter(
            "mixserve_engine_restarts", "Engine processes that were replaced.", registry=registry
        )

    def record_reload(self, succeeded: bool) -> None:
        self._last_reload_successful.set(succeeded)
        counter = self._success_counter if succeeded else self._failure_counter
        counter.inc()
