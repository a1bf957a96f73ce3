"""The gateway's error document."""

from msgspec import Struct


class Problem(Struct, kw_only=True):
    """An RFC 9457 problem document. Programs should tell problems apart by `code`."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
    code: str
