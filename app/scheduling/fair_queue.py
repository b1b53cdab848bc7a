"""A queue that serves every owner at an equal rate, regardless of how much it has enqueued."""

import heapq
import itertools
from collections.abc import Hashable


class FairQueue[T]:
    """Weighted fair queueing: items are dequeued in order of virtual finish time.

    That is the time at which an item would finish if all owners were served concurrently, so a
    low-cost item precedes high-cost ones and no item starves. Not thread-safe.
    """

    def __init__(self) -> None:
        # The service that a continuously backlogged owner would have received.
        self._virtual_time = 0.0
        self._sequence_numbers = itertools.count()
        # Entries are (virtual finish time, sequence number, cost, owner, item).
        self._heap: list[tuple[float, int, float, Hashable, T]] = []
        # Per owner: the virtual finish time of its last item, and its item count.
        self._owners: dict[Hashable, tuple[float, int]] = {}

    def __len__(self) -> int:
        return len(self._heap)

    def put(self, owner: Hashable, cost: float, item: T) -> None:
        start_time, item_count = self._owners.get(owner, (self._virtual_time, 0))
        finish_time = start_time + cost
        self._owners[owner] = (finish_time, item_count + 1)
        heapq.heappush(self._heap, (finish_time, next(self._sequence_numbers), cost, owner, item))

    def peek(self) -> T:
        return self._heap[0][-1]

    def pop(self) -> T:
        _, _, cost, owner, item = heapq.heappop(self._heap)
        self._virtual_time += cost / len(self._owners)
        finish_time, item_count = self._owners.pop(owner)
        if item_count > 1:
            self._owners[owner] = (finish_time, item_count - 1)
        return item

    def remove_owner(self, owner: Hashable) -> list[T]:
        """Remove and return all items of `owner`."""
        if not self._owners.pop(owner, None):
            return []
        removed_items = [entry[4] for entry in self._heap if entry[3] == owner]
        self._heap = [entry for entry in self._heap if entry[3] != owner]
        heapq.heapify(self._heap)
        return removed_items
