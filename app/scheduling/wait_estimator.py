"""Estimates queueing delay from the pending work and the measured throughput."""

import math
import threading
from collections.abc import Hashable

from app.scheduling.counters import CounterStore

# Time constant of the exponential decay applied to throughput measurements.
DECAY_TIME_SECONDS = 5.0


class WaitEstimator:
    """Tracks one pipeline stage's pending work per request, in a unit that the caller defines."""

    def __init__(self, seconds_per_unit: float, thread_count: int = 1) -> None:
        self._thread_count = thread_count
        self._pending_units: dict[Hashable, float] = {}
        # The initial estimate has the weight of one second of measurements.
        self._measured_seconds = 1.0
        self._measured_units = 1.0 / seconds_per_unit
        self._lock = threading.Lock()

    def set_pending_units(self, owner: Hashable, units: float) -> None:
        """Add `owner`, which must not be pending already."""
        with self._lock:
            self._pending_units[owner] = units
            self._publish_change(units, 1)

    def subtract_units(self, owner: Hashable, units: float) -> None:
        with self._lock:
            if owner in self._pending_units:
                self._pending_units[owner] -= units
                self._publish_change(-units, 0)

    def remove_owner(self, owner: Hashable) -> None:
        with self._lock:
            if owner in self._pending_units:
                self._publish_change(-self._pending_units.pop(owner), -1)

    def get_pending_units(self) -> float:
        with self._lock:
            return sum(self._pending_units.values())

    def record_duration(self, units: float, seconds: float) -> None:
        """Update the exponential moving average: one thread processed `units` in `seconds`."""
        decay = math.exp(-seconds / (DECAY_TIME_SECONDS * self._thread_count))
        with self._lock:
            self._measured_seconds = decay * self._measured_seconds + seconds
            self._measured_units = decay * self._measured_units + units

    def get_seconds_per_unit(self) -> float:
        """Return the reciprocal of the throughput of all threads together."""
        return self._measured_seconds / self._measured_units / self._thread_count

    def estimate_wait_seconds(self, units: float = math.inf) -> float:
        """Estimate the queueing delay in seconds for a request of `units`.

        Under fair queueing, each pending request contributes `min(its units, units)`. The default
        therefore gives the time to complete all pending work.
        """
        with self._lock:
            units_ahead = sum(
                [pending if pending < units else units for pending in self._pending_units.values()]
            )
            return (units_ahead + self._count_external_units(units)) * self.get_seconds_per_unit()

    def _publish_change(self, unit_delta: float, owner_delta: int) -> None:
        pass

    def _count_external_units(self, units: float) -> float:
        return 0


class SharedWaitEstimator(WaitEstimator):
    """Also counts the pending work of other processes. Its units must be whole numbers."""

    def __init__(self, seconds_per_unit: float, counters: CounterStore, stage_name: str) -> None:
        super().__init__(seconds_per_unit)
        self._unit_counter = counters.open_counter(f"pending units of {stage_name}")
        self._owner_counter = counters.open_counter(f"pending owners of {stage_name}")

    def _publish_change(self, unit_delta: float, owner_delta: int) -> None:
        self._unit_counter.add(int(unit_delta))
        self._owner_counter.add(owner_delta)

    def _count_external_units(self, units: float) -> float:
        """Return an upper bound on the sum of `min(its units, units)` over the other requests."""
        owner_count = self._owner_counter.get_external_total()
        if not owner_count:
            return 0
        return min(self._unit_counter.get_external_total(), owner_count * units)
