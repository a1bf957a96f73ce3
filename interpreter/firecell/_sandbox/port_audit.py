"""Record requests to ports in the audit trail.

A page makes hundreds, so those of one caller and port share an entry.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from firecell._audit.auditor import Auditor
from firecell._models.callers import current_origin

_SHARED_FOR_S = 60.0
_MAX_PATHS = 50
_MAX_PATH_CHARS = 200


@dataclass
class _Entry:
    port: int
    write: Callable[..., None]
    ends_at: float
    requests: int = 0
    paths: list[str] = field(default_factory=list)
    bytes_sent: int = 0
    bytes_received: int = 0

    def count(self, sent: int, received: int) -> None:
        self.bytes_sent += sent
        self.bytes_received += received

    def note(self) -> None:
        names = ("port", "requests", "paths", "bytes_sent", "bytes_received")
        self.write(**{name: getattr(self, name) for name in names})


class PortAudit:
    def __init__(self, auditor: Auditor) -> None:
        self._auditor = auditor
        # Oldest first.
        self._current: dict[tuple[str | None, int], _Entry] = {}

    @contextlib.contextmanager
    def recording(self, port: int, request_line: str) -> Iterator[Callable[[int, int], None]]:
        """Record one request. The block reports the bytes that it sends and receives."""
        entry = self._entry_for(port)
        entry.requests += 1
        if (line := request_line[:_MAX_PATH_CHARS]) not in entry.paths and len(entry.paths) < _MAX_PATHS:
            entry.paths.append(line)
        entry.note()
        try:
            yield entry.count
        finally:
            entry.note()

    def _entry_for(self, port: int) -> _Entry:
        now, origin = time.monotonic(), current_origin.get()
        while self._current and self._current[oldest := next(iter(self._current))].ends_at <= now:
            del self._current[oldest]
        if (key := (origin.caller.key if origin else None, port)) not in self._current:
            self._current[key] = _Entry(port, self._auditor.open_entry("port"), now + _SHARED_FOR_S)
        return self._current[key]
