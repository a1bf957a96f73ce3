"""Match an answer to its request."""

from typing import NamedTuple

from firecell._core.envelopes import Header


class RequestKey(NamedTuple):
    """The type counts, because a kernel manager and its clients share a session and number their messages alike."""

    session: str
    id: str
    type: str

    @classmethod
    def of(cls, header: Header) -> "RequestKey":
        return cls(header.session, header.msg_id, header.msg_type)
