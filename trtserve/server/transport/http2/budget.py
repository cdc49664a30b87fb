"""Bound the memory of requests that are still arriving."""

from collections.abc import Callable


class Budget:
    """A message over one window waits for a share of half the limit, so that large requests queue instead of failing.

    What all streams send ahead of that is counted too, and past the limit it is refused.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.held = 0
        self._granted: dict[object, int] = {}
        self._waiting: dict[object, tuple[int, Callable[[], None]]] = {}
        self._unpromised = limit // 2

    def reserve(self, owner: object, size: int, on_granted: Callable[[], None]) -> bool:
        """Whether `owner` has its share. If not, `on_granted` is called once it has, in order of asking."""
        if owner not in self._granted and owner not in self._waiting:
            if self._waiting or size > self._unpromised:
                self._waiting[owner] = size, on_granted
            else:
                self._grant(owner, size)
        return owner in self._granted

    def is_granted(self, owner: object) -> bool:
        return owner in self._granted

    def release(self, owner: object) -> None:
        self._waiting.pop(owner, None)
        self._unpromised += self._granted.pop(owner, 0)
        while self._waiting:
            first, (size, on_granted) = next(iter(self._waiting.items()))
            if size > self._unpromised:
                return
            del self._waiting[first]
            self._grant(first, size)
            on_granted()

    def _grant(self, owner: object, size: int) -> None:
        self._granted[owner] = size
        self._unpromised -= size
