"""Admission control: limits the pending requests and bytes. For the event loop thread only.

Body bytes are counted as they arrive, and a request is counted once its body is complete. A client
that declares an upload and sends nothing therefore reserves nothing.
A response is counted from before it is built until it has been sent.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial

from app.errors import OverloadedError
from app.scheduling.counters import CounterStore, SharedCounter

# When the byte limit is reached, an upload that lags the minimum rate by this much is evicted.
EVICTION_LAG_SECONDS = 2.0
# With multiple models, the fraction of capacity that is reserved for those with little load.
RESERVED_FRACTION = 0.25
# Received bytes extend an upload's deadline at this rate, so a slower upload eventually times out
# like a stalled one.
MIN_UPLOAD_BYTES_PER_SECOND = 4096
# The upload timer is not rescheduled if its deadline is within this much of the maximum.
TIMER_SLACK_SECONDS = 0.05
# A larger response is streamed in chunks of this size.
MAX_SMALL_RESPONSE_BYTES = 64 * 2**10
# The fraction of the byte limit that large responses can use. The remainder is reserved for
# requests with small responses.
LARGE_RESPONSE_FRACTION = 0.5


@dataclass(frozen=True)
class Usage:
    """The pending requests and bytes of one model, or of all models."""

    requests: SharedCounter
    bytes: SharedCounter


def _open_usage(counters: CounterStore, model_name: str) -> Usage:
    return Usage(
        counters.open_counter(f"requests of {model_name}"),
        counters.open_counter(f"bytes of {model_name}"),
    )


@dataclass(eq=False)
class Reservation:
    """The capacity that one request holds."""

    model_usage: Usage
    byte_count: int = 0
    is_admitted: bool = False
    # Set while the body is being received. On expiry, the upload fails with status 408.
    timeout: asyncio.Timeout | None = None
    # The part of `byte_count` that belongs to a large response.
    large_response_bytes: int = 0
    # Both are set while a large response is being sent.
    send_start_time: float = 0
    reset_connection: Callable[[], None] | None = None


class AdmissionController:
    """The limits apply to all workers that share `counters`."""

    def __init__(
        self, max_requests: int, max_bytes: int, upload_timeout: float, counters: CounterStore
    ) -> None:
        self._max_requests = max_requests
        self._max_bytes = max_bytes
        self.upload_timeout = upload_timeout
        self.model_count = 1
        self._reservations: set[Reservation] = set()
        self._get_model_usage = cache(partial(_open_usage, counters))
        self._usage = self._get_model_usage("")
        self._large_response_bytes = counters.open_counter("large response bytes")
        # Counts rejections for lack of memory, to which the other workers respond by evicting.
        self._shortages = counters.open_counter("memory shortages")
        self._handled_shortage_count = self._shortages.get_external_total()

    @contextmanager
    def open_reservation(self, model_name: str) -> Iterator[Reservation]:
        """Yield an empty reservation, and release its capacity on exit."""
        reservation = Reservation(self._get_model_usage(model_name))
        self._reservations.add(reservation)
        try:
            yield reservation
        finally:
            self._reservations.remove(reservation)
            if reservation.is_admitted:
                self._count_requests(reservation, -1)
            self._release_bytes(reservation)

    @contextmanager
    def track_response(
        self, model_name: str, byte_count: int, reset_connection: Callable[[], None] | None
    ) -> Iterator[None]:
        """Count a large response while it is sent, replacing the estimate made for its request."""
        with self.open_reservation(model_name) as reservation:
            self._acquire_bytes(reservation, byte_count, byte_count)
            reservation.send_start_time = asyncio.get_running_loop().time()
            reservation.reset_connection = reset_connection
            yield

    def check_capacity(self, reservation: Reservation, byte_count: int) -> None:
        """Reject the request unless there is capacity for it and for `byte_count` more bytes."""

        def has_capacity() -> bool:
            return self._usage.bytes.get_total() + byte_count <= self._max_bytes

        if not has_capacity():
            self._evict_stalled_uploads(excluded=reservation)
            self._evict_slow_readers(has_capacity)
        request_count = self._usage.requests.get_total()
        if request_count >= self._max_requests:
            raise OverloadedError(
                reason=f"{request_count} requests are pending, which reaches "
                f"--max-pending-requests={self._max_requests}"
            )
        pending_bytes = self._usage.bytes.get_total() + byte_count
        if pending_bytes > self._max_bytes:
            self._shortages.add(1)
            raise OverloadedError(
                reason=f"{pending_bytes:,} bytes would be pending, which "
                f"exceeds the limit of {self._max_bytes:,} (see --max-pending-mib)"
            )
        if self.model_count > 1 and self._would_use_reserved_capacity(reservation, byte_count):
            raise OverloadedError(
                reason=f"This model is busy, and the last {RESERVED_FRACTION:.0%} of the capacity "
                "for pending requests is reserved for other models"
            )

    def evict_for_other_workers(self) -> None:
        """Evict stalled clients if another worker has lacked memory since the previous call."""
        shortage_count = self._shortages.get_external_total()
        if shortage_count > self._handled_shortage_count:
            self._evict_stalled_uploads()
            self._evict_slow_readers(lambda: False)
        self._handled_shortage_count = shortage_count

    def _would_use_reserved_capacity(self, reservation: Reservation, byte_count: int) -> bool:
        """Return whether a busy model would use the capacity that is reserved for other models."""
        if self._compute_utilization(self._usage, byte_count) < 1 - RESERVED_FRACTION:
            return False
        model_utilization = self._compute_utilization(
            reservation.model_usage, -reservation.byte_count
        )
        return model_utilization >= RESERVED_FRACTION / self.model_count

    def _compute_utilization(self, usage: Usage, extra_bytes: int) -> float:
        return max(
            usage.requests.get_total() / self._max_requests,
            (usage.bytes.get_total() + extra_bytes) / self._max_bytes,
        )

    def add_bytes(self, reservation: Reservation, byte_count: int) -> None:
        """Count `byte_count` received body bytes, and extend the upload's deadline."""
        self.check_capacity(reservation, byte_count)
        self._acquire_bytes(reservation, byte_count)
        timeout = reservation.timeout
        deadline = timeout.when() if timeout else None
        if timeout and deadline:
            max_deadline = asyncio.get_running_loop().time() + self.upload_timeout
            if max_deadline - deadline > TIMER_SLACK_SECONDS:
                timeout.reschedule(
                    min(max_deadline, deadline + byte_count / MIN_UPLOAD_BYTES_PER_SECOND)
                )

    def admit_request(self, reservation: Reservation, work_bytes: int, response_bytes: int) -> None:
        """Count a fully received request and its response. An idle server never rejects one."""
        large_bytes = response_bytes if response_bytes > MAX_SMALL_RESPONSE_BYTES else 0

        def has_response_capacity() -> bool:
            pending_bytes = self._large_response_bytes.get_total()
            if not (large_bytes and pending_bytes):
                return True
            return pending_bytes + large_bytes <= LARGE_RESPONSE_FRACTION * self._max_bytes

        if not has_response_capacity():
            self._evict_slow_readers(has_response_capacity)
        if not has_response_capacity():
            self._shortages.add(1)
            raise OverloadedError(
                reason=f"Large responses would exceed {LARGE_RESPONSE_FRACTION:.0%} of the "
                f"limit of {self._max_bytes:,} pending bytes (see --max-pending-mib)"
            )
        if self._usage.requests.get_total() or self._large_response_bytes.get_total():
            self.check_capacity(reservation, work_bytes + response_bytes)
        self._acquire_bytes(reservation, work_bytes + response_bytes, large_bytes)
        reservation.is_admitted = True
        self._count_requests(reservation, 1)

    def _count_requests(self, reservation: Reservation, request_count: int) -> None:
        self._usage.requests.add(request_count)
        reservation.model_usage.requests.add(request_count)

    def _evict_stalled_uploads(self, excluded: Reservation | None = None) -> None:
        now = asyncio.get_running_loop().time()
        for reservation in self._reservations:
            timeout = reservation.timeout
            if (
                reservation is excluded
                or not (reservation.byte_count and timeout)
                or timeout.expired()
            ):
                continue
            if (timeout.when() or now) < now + self.upload_timeout - EVICTION_LAG_SECONDS:
                timeout.reschedule(now)
                # Prevent a chunk that is already in flight from extending the deadline again.
                reservation.timeout = None
                self._release_bytes(reservation)

    def _evict_slow_readers(self, has_capacity: Callable[[], bool]) -> None:
        """Reset responses older than `upload_timeout`, oldest first, until `has_capacity()`."""
        cutoff_time = asyncio.get_running_loop().time() - self.upload_timeout
        overdue = [
            reservation
            for reservation in self._reservations
            if reservation.reset_connection and reservation.send_start_time < cutoff_time
        ]
        for reservation in sorted(overdue, key=lambda reservation: reservation.send_start_time):
            if reservation.reset_connection and not has_capacity():
                reservation.reset_connection()
                reservation.reset_connection = None
                self._release_bytes(reservation)

    def _acquire_bytes(
        self, reservation: Reservation, byte_count: int, large_bytes: int = 0
    ) -> None:
        reservation.byte_count += byte_count
        self._usage.bytes.add(byte_count)
        reservation.model_usage.bytes.add(byte_count)
        if large_bytes:
            reservation.large_response_bytes += large_bytes
            self._large_response_bytes.add(large_bytes)

    def _release_bytes(self, reservation: Reservation) -> None:
        self._acquire_bytes(reservation, -reservation.byte_count, -reservation.large_response_bytes)
