"""One end's sliding window of a relay, with no I/O. It lets a new stream carry on with nothing lost or doubled.

Each end numbers its frames from 1 and keeps them until the peer acknowledges them. On a new stream each end says
how many it has received, and the other sends the rest again.
"""

from collections import deque
from collections.abc import Sequence

from firecell_guest._wire.frames import Frame, Kind, WireError, encode

WINDOW_BYTES = 2**20
# Below the window, so a sender that has no room is always owed an acknowledgement.
ACK_AFTER_BYTES = 2**16


class SlidingWindow:
    def __init__(self) -> None:
        self.received = 0
        self._received_bytes_since_ack = 0
        self._acknowledged = 0
        self._kept: deque[bytes] = deque()
        self._kept_bytes = 0

    @property
    def has_room(self) -> bool:
        """Whether the sender may go on. It can overshoot the window by one frame."""
        return self._kept_bytes < WINDOW_BYTES

    def record(self, kind: Kind, parts: Sequence[bytes]) -> bytes:
        """Number and keep an outgoing frame, and return its bytes."""
        data = encode(Frame(kind, parts, self._acknowledged + len(self._kept) + 1))
        self._kept.append(data)
        self._kept_bytes += len(data)
        return data

    def accept(self, frame: Frame) -> bytes | None:
        """Count an incoming frame, and return an acknowledgement to send if one is due."""
        if frame.number != self.received + 1:
            raise WireError(f"frame {frame.number} came where frame {self.received + 1} was due")
        self.received += 1
        self._received_bytes_since_ack += frame.size
        if self._received_bytes_since_ack < ACK_AFTER_BYTES:
            return None
        self._received_bytes_since_ack = 0
        return encode(Frame(Kind.ACK, number=self.received))

    def acknowledge(self, number: int) -> None:
        if not self._acknowledged <= number <= self._acknowledged + len(self._kept):
            raise WireError(f"frame {number} cannot be acknowledged now")
        while self._acknowledged < number:
            self._kept_bytes -= len(self._kept.popleft())
            self._acknowledged += 1

    def resume(self, peer_received: int) -> list[bytes]:
        """Return what must be sent first on a new stream."""
        self.acknowledge(peer_received)
        return list(self._kept)
