"""Recover from a dropped WebSocket, with no request lost or run twice. There is no I/O here.

A gateway repeats what it is not sure that we got, but does not say what it got from us. So after a drop a probe goes to
the back of the kernel's queue, and shell requests wait. Once it is answered, a request that has left no trace never
arrived, and one that has begun and not ended has lost its reply. That holds only while the gateway keeps our session.
"""

import time
import uuid
from collections import deque
from dataclasses import dataclass

from firecell._agent.streams import decode
from firecell._messaging.envelopes import Envelope, Header
from firecell._provisioner.messages import (
    RecentSet,
    RequestKey,
    error_content,
    iopub_message,
    reply_message,
    request_message,
)

_MAX_KEPT_BYTES = 64 * 2**20
_MAX_KEPT = 8192
# More than a gateway keeps for replay.
_REMEMBERED_IDS = 4096
# Less than a gateway keeps the session of a client that is away.
_SESSION_S = 540.0
_LOST = error_content("ReplyLost", "The gateway was out of reach for too long. This request may or may not have run.")


@dataclass
class _Sent:
    envelope: Envelope
    header: Header
    # By the wall clock, which also runs while the machine sleeps.
    at: float
    has_arrived: bool = False


class RequestTracker:
    def __init__(self) -> None:
        self._waiting: deque[Envelope] = deque()
        self._held: list[Envelope] = []
        self._unanswered: dict[RequestKey, _Sent] = {}
        self._kept_bytes = 0
        self._seen = RecentSet(_REMEMBERED_IDS)
        self._session = uuid.uuid4().hex
        self._probe: Envelope | None = None

    @property
    def has_room(self) -> bool:
        kept = len(self._waiting) + len(self._held) + len(self._unanswered)
        return kept < _MAX_KEPT and self._kept_bytes < _MAX_KEPT_BYTES

    def add(self, envelope: Envelope) -> None:
        self._waiting.append(envelope)
        self._kept_bytes += envelope.size

    def next_to_send(self) -> Envelope | None:
        while self._waiting:
            envelope = self._waiting.popleft()
            header = decode(envelope.header, Header)
            key = RequestKey.of(header)
            if header.session == self._session or not header.msg_type.endswith("_request") or key in self._unanswered:
                self._kept_bytes -= envelope.size
            elif self._probe and envelope.channel == "shell" and not header.subshell_id:
                self._held.append(envelope)
                continue
            else:
                self._unanswered[key] = _Sent(envelope, header, time.time())
            return envelope
        return None

    def oldest_cell(self) -> bytes | None:
        """Return the header of the cell that the user is waiting for."""
        kept = [*(sent.envelope for sent in self._unanswered.values()), *self._held, *self._waiting]
        return next((one.header for one in kept if decode(one.header, Header).msg_type == "execute_request"), None)

    def reconnected(self) -> None:
        """Queue what a new connection needs first: the unanswered control requests, and a probe."""
        # An interrupt or a restart cannot wait for the probe, and does little harm twice.
        control = [key for key, sent in self._unanswered.items() if sent.envelope.channel == "control"]
        again = [self._unanswered.pop(key).envelope for key in control]
        if self._probe or self._unanswered:
            self._probe = request_message(self._session, "shell", "kernel_info_request", {})
            self._kept_bytes += self._probe.size
            again.append(self._probe)
        self._waiting.extendleft(reversed(again))

    def receive(self, envelope: Envelope) -> list[Envelope]:
        """Track a message from the gateway, and return the messages to pass on for it."""
        header, parent = decode(envelope.header, Header), decode(envelope.parent_header, Header)
        if not self._seen.add((header.session, header.msg_id)):
            return []
        is_reply = envelope.channel in ("shell", "control")
        if parent.session == self._session:
            return self._reconcile() if is_reply and self._probe and parent.msg_id == self._probe.id else []
        if sent := self._unanswered.get(key := RequestKey.of(parent)):
            sent.has_arrived = True
            if is_reply:
                self._kept_bytes -= self._unanswered.pop(key).envelope.size
        return [envelope._replace(type=header.msg_type, id=header.msg_id)]

    def _reconcile(self) -> list[Envelope]:
        """Once the probe is answered, resend the requests that never arrived, and fail those whose reply is lost."""
        again, answers = [], []
        session_is_lost = False
        for key, sent in list(self._unanswered.items()):
            # The probe says nothing about what runs beside the main shell.
            if sent.envelope.channel != "shell" or sent.header.subshell_id:
                continue
            del self._unanswered[key]
            session_is_lost |= sent.has_arrived or time.time() - sent.at > _SESSION_S
            if session_is_lost:
                self._kept_bytes -= sent.envelope.size
                parent = sent.envelope.header
                answers += [
                    iopub_message(parent, "error", _LOST),
                    reply_message("shell", sent.header.msg_type, parent, {"status": "error", **_LOST}),
                    iopub_message(parent, "status", {"execution_state": "idle"}),
                ]
            else:
                again.append(sent.envelope)
        self._waiting.extendleft(reversed([*again, *self._held]))
        self._held, self._probe = [], None
        return answers
