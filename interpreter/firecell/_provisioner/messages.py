"""The Jupyter messages that the daemon writes itself, and what it needs to match and deduplicate messages."""

import uuid
from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

from firecell._messaging.envelopes import Envelope, Header, host_message


class RequestKey(NamedTuple):
    """A request's identity. The type counts, since a manager and its clients share a session and message numbers."""

    session: str
    id: str
    type: str

    @classmethod
    def of(cls, header: Header) -> "RequestKey":
        return cls(header.session, header.msg_id, header.msg_type)


class RecentSet:
    """A set that forgets its oldest members."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._members: OrderedDict[Hashable, None] = OrderedDict()

    def add(self, member: Hashable) -> bool:
        """Add a member, and return whether it is new."""
        if member in self._members:
            return False
        self._members[member] = None
        if len(self._members) > self._size:
            self._members.popitem(last=False)
        return True


_SESSION = str(uuid.uuid4())


def iopub_message(parent: bytes, kind: str, content: object) -> Envelope:
    return host_message(_SESSION, "iopub", kind, parent, content)


def reply_message(channel: str, request_type: str, parent: bytes, content: dict[str, object]) -> Envelope:
    if request_type == "execute_request":
        content = {"execution_count": None, **content}
    return host_message(_SESSION, channel, f"{request_type.removesuffix('_request')}_reply", parent, content)


def request_message(session: str, channel: str, kind: str, content: object) -> Envelope:
    return host_message(session, channel, kind, b"{}", content)


def error_content(name: str, message: str) -> dict[str, object]:
    return {"ename": name, "evalue": message, "traceback": [f"{name}: {message}"]}
