"""The headers that go with a request from a gateway to a worker, and back with the reply.

It imports nothing of Ray's.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field

from msgspec import Struct

from firecell._cluster.models import Requirements
from firecell._errors import FirecellError

REQUEST_META_HEADER, REPLY_META_HEADER = "Firecell-Errand", "Firecell-Note"


class RequestMeta(Struct, kw_only=True, omit_defaults=True):
    """What a gateway tells a worker about a request that it forwards."""

    secret: str
    client: str = ""
    is_tls: bool = False
    # The id of the sandbox, kernel, checkpoint or token that the request is about.
    subject: str | None = None
    # No node has the subject, so this one is to answer. `lost_on` had it last.
    is_final: bool = False
    lost_on: str | None = None
    # Ray has chosen this node for the sandbox that the request makes, perhaps from another node's checkpoint.
    is_placed: bool = False
    checkpoint: str | None = None
    # Another node has counted it toward the tenant's rate.
    is_repeat: bool = False


class PageMeta(Struct):
    """The position of a reply that is one page of a list. `places` sort as its items do."""

    places: list[str]
    limit: int
    is_descending: bool


class ReplyMeta(Struct, kw_only=True, omit_defaults=True):
    """What a worker tells the gateway with a reply.

    It bears the secret too, since a server in a sandbox writes its own headers.
    """

    secret: str
    is_misdirected: bool = False
    wanted: Requirements | None = None
    is_full: bool = False
    # The ids of the sandboxes and kernels that the request made.
    made: list[str] = []
    page: PageMeta | None = None
    # The request gave a checkpoint's name. This is when the node's newest of that name was made, or 0 for none.
    named_at: float | None = None


@dataclass
class ForwardedRequest:
    """A request that a worker is answering for a gateway."""

    meta: RequestMeta
    reply_meta: ReplyMeta
    on_end: list[Callable[[], None]] = field(default_factory=list)

    def end(self) -> None:
        while self.on_end:
            self.on_end.pop()()


class NotPlaced(FirecellError):
    """A create that needs a node. Only a gateway sees it, and sends the request again where Ray chooses."""

    code = "not-placed"
    status = 421


current_forwarded: ContextVar[ForwardedRequest | None] = ContextVar("current_visit", default=None)
