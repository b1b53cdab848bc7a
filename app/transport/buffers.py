"""A limit on the memory that all connections buffer outside of admission control.

One connection buffers little: its headers, pipelined data and the unsent tail of a response. But a
single client can open thousands of connections.
"""

from typing import Protocol

MAX_TOTAL_BYTES = 64 * 2**20
# Buffers up to this size are not counted: an idle connection costs about as much.
MAX_UNTRACKED_BYTES = 8 * 2**10


class ResettableConnection(Protocol):
    def reset_connection(self) -> None: ...


class BufferLimiter:
    def __init__(self, worker_count: int = 1) -> None:
        """`MAX_TOTAL_BYTES` is divided evenly among `worker_count` workers."""
        self._max_bytes = MAX_TOTAL_BYTES // worker_count
        # Ordered by when the connection started buffering, oldest first.
        self._bytes_by_connection: dict[ResettableConnection, int] = {}
        self._total_bytes = 0

    def record_usage(self, connection: ResettableConnection, byte_count: int) -> None:
        """Record the bytes that `connection` buffers.

        While the total exceeds the limit, reset the connection that has buffered longest.
        """
        if byte_count <= MAX_UNTRACKED_BYTES:
            self._total_bytes -= self._bytes_by_connection.pop(connection, 0)
            return
        self._total_bytes += byte_count - self._bytes_by_connection.get(connection, 0)
        self._bytes_by_connection[connection] = byte_count
        while self._total_bytes > self._max_bytes:
            oldest_connection = next(iter(self._bytes_by_connection))
            self.record_usage(oldest_connection, 0)
            oldest_connection.reset_connection()
