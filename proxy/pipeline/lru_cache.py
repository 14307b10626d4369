"""A cache that is bounded by the size of its entries."""

from collections import OrderedDict


class LruCache[K, V]:
    """Evicts the least recently used entry. Unlike cachetools', it keeps a newest entry that exceeds `capacity`."""

    def __init__(self, capacity: int) -> None:
        self._free_capacity = capacity
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()

    def __contains__(self, key: K) -> bool:
        return key in self._entries

    def get(self, key: K) -> V | None:
        entry = self._entries.get(key)
        if entry is None:
            return None
        self._entries.move_to_end(key)
        return entry[0]

    def put(self, key: K, value: V, size: int = 1) -> None:
        self._free_capacity += self._entries.pop(key, (None, 0))[1] - size
        self._entries[key] = value, size
        while self._free_capacity < 0 and len(self._entries) > 1:
            self._free_capacity += self._entries.popitem(last=False)[1][1]
