"""Links, each of which opens one port of one sandbox."""

import re
from typing import Annotated

from msgspec import Meta, Struct

from firecell._errors import InvalidRequest
from firecell._models.keys import Key

LINK_PREFIX = "fcl"
DEFAULT_LINK_TTL_S = 3600.0

_MAX_LINK_TTL_S = 366 * 86_400

Port = Annotated[int, Meta(ge=1, le=65_535)]
_Origin = Annotated[
    str,
    Meta(
        pattern=r"^https?://[a-z0-9][a-z0-9.-]{0,252}(:[0-9]{1,5})?$(?!\n)",
        description="The origin of a page that may show it in a frame, such as https://app.example.com.",
    ),
]


class LinkRequest(Struct, kw_only=True, forbid_unknown_fields=True):
    port: Port
    ttl: Annotated[float, Meta(gt=0, le=_MAX_LINK_TTL_S, description="Seconds from now until it expires.")] = (
        DEFAULT_LINK_TTL_S
    )
    name: Annotated[str, Meta(max_length=200, description="A note of what it is for.")] | None = None
    embed_in: _Origin | None = None


class Link(Key, kw_only=True):
    """A credential that opens `port` of `sandbox_id`, and nothing else."""

    port: int
    embed_in: str | None = None


class NewLink(Link, kw_only=True):
    """A link that was just made.

    `url` is for a browser, and `direct_url` for a program. Both hold the secret, and are shown only this once.
    """

    url: str
    direct_url: str

    def __repr__(self) -> str:
        return f"NewLink(id={self.id!r}, sandbox_id={self.sandbox_id!r}, port={self.port}, url=...)"


def parse_port(text: str) -> int:
    if not (re.fullmatch(r"[1-9][0-9]{0,4}", text) and int(text) <= 65_535):
        raise InvalidRequest("a port is a number from 1 to 65535")
    return int(text)
