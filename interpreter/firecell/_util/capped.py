"""Collections that keep their head and their tail once they are full, and count what fell out between."""

import io
from collections import deque
from typing import Generic, TypeVar

Item = TypeVar("Item")


def cut_notice(count: int, unit: str) -> str:
    return f"[firecell: {count:,} {unit} cut]"


def cap_text(text: str, limit: int) -> str:
    capped = CappedText(limit)
    capped.add(text)
    return capped.text()


class CappedText:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._tail_limit = limit // 2
        self._head = io.StringIO(newline="")
        self._tail = io.StringIO(newline="")
        self._total = 0

    @property
    def cut(self) -> int:
        return max(0, self._total - self._limit)

    @property
    def total(self) -> int:
        return self._total

    def add(self, text: str) -> None:
        room = max(0, self._limit - self._tail_limit - self._total)
        self._total += len(text)
        self._head.write(text[:room])
        self._tail.write(text[max(room, len(text) - self._tail_limit) :])
        # Trimming only at twice the limit keeps the cost in step with the text.
        if self._tail.tell() > 2 * self._tail_limit:
            kept = self._kept_tail()
            self._tail = io.StringIO(newline="")
            self._tail.write(kept)

    def extended(self, text: str) -> "CappedText":
        """A copy with `text` added."""
        longer = CappedText(self._limit)
        longer._head.write(self._head.getvalue())
        longer._tail.write(self._kept_tail())
        longer._total = self._total
        longer.add(text)
        return longer

    def text(self) -> str:
        return self._head.getvalue() + self._middle() + self._kept_tail()

    def kept_before(self, place: int) -> int:
        """Return where a place in all that was added is in `text`."""
        head, place = self._limit - self._tail_limit, min(place, self._total)
        return place if place <= head else max(head, place - self.cut) + len(self._middle())

    def _middle(self) -> str:
        return f"\n{cut_notice(self.cut, 'characters')}\n" if self.cut else ""

    def _kept_tail(self) -> str:
        return self._tail.getvalue()[max(0, self._tail.tell() - self._tail_limit) :]


class CappedList(Generic[Item]):
    """Half of each limit goes to the head. The tail has the rest, and always holds the last item."""

    def __init__(self, max_items: int, max_bytes: int) -> None:
        self.cut = 0
        self._max_items = max_items
        self._max_bytes = max_bytes
        self._bytes = 0
        self.head: list[Item] = []
        self._tail: deque[tuple[Item, int]] = deque()

    @property
    def tail(self) -> list[Item]:
        return [item for item, _ in self._tail]

    @property
    def total(self) -> int:
        return len(self.head) + self.cut + len(self._tail)

    def kept_before(self, place: int) -> int:
        """Return where a place among all that were added is, if one item stands for those that were cut."""
        head, place = len(self.head), min(place, self.total)
        return place if place <= head else max(head, place - self.cut) + bool(self.cut)

    def charge(self, size: int) -> bool:
        """Count the growth of items that are already held, if there is room for it."""
        if size and self._bytes + size > self._max_bytes:
            return False
        self._bytes += size
        return True

    def add(self, item: Item, size: int) -> None:
        self._bytes += size
        if not self._tail and len(self.head) < self._max_items // 2 and self._bytes <= self._max_bytes // 2:
            self.head.append(item)
            return
        self._tail.append((item, size))
        while len(self._tail) > 1 and (
            len(self.head) + len(self._tail) > self._max_items or self._bytes > self._max_bytes
        ):
            self._bytes -= self._tail.popleft()[1]
            self.cut += 1
