"""A future that collects one result per image of a request."""

import threading
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress


class BatchFuture[T](Future[list[T]]):
    """A future of a list, resolved once every index is set. Cancelling drops its queued tasks."""

    def __init__(self, item_count: int) -> None:
        super().__init__()
        self._item_count = item_count
        self._items: dict[int, T] = {}
        self._lock = threading.Lock()

    def set_item(self, index: int, item: T) -> None:
        """Set the item at `index`, unless it is already set."""
        with self._lock:
            self._items.setdefault(index, item)
            is_complete = len(self._items) == self._item_count
        if is_complete:
            # Another thread may cancel the future at any time.
            with suppress(InvalidStateError):
                self.set_result([self._items[index] for index in range(self._item_count)])

    def try_set_exception(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.set_exception(error)
