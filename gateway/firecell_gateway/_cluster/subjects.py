"""Which sandbox a request is about. It goes by the look of ids, and lists no routes.

A wrong guess opens nothing: the worker that gets the request checks its credentials as one machine would.
"""

import re
from collections.abc import Mapping
from urllib.parse import unquote

from firecell._ingress.access import LINK_PATH, PREVIEW_HOST

_SANDBOX = "sb[0-9a-f]{20}"
_STORED = "(?:sb|cp)[0-9a-f]{20}"
_KERNEL = "[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
# Any of the keyring's but a tenant's key.
_TOKEN = "fc[a-jl-z][0-9a-f]{16}"

_IN_HOST = re.compile(PREVIEW_HOST, re.IGNORECASE)
_IN_LINK = re.compile(f"{LINK_PATH}/({_TOKEN})_")
_IN_PATH = re.compile(f"(?:/[^/]*){{0,3}}?/({_STORED}|{_KERNEL})(?:/|$)")
_IN_CREDENTIAL = re.compile(f"(?:\\w+ +|(?:.*&)?token=)?({_TOKEN})_")
_IN_BODY = re.compile(f'"(?:checkpoint|templateID|name)"\\s*:\\s*"({_STORED})"'.encode())
_IS_SANDBOX = re.compile(f"({_SANDBOX})")


def subject_of(path: str, query: str, headers: Mapping[str, str]) -> str | None:
    """Find the id that a request is about. The headers' names are in lower case.

    Under a port's own host name, the rest of the request is the server's business.
    """
    if found := _IN_HOST.fullmatch(headers.get("host", "")):
        return found[2].lower()
    credential = headers.get("authorization") or headers.get("x-api-key") or query
    # A sandbox's token is known only where its sandbox is, so only there does it get the usual answer for another.
    found = _IN_LINK.match(path) or _IN_CREDENTIAL.match(credential)
    found = found or _IS_SANDBOX.fullmatch(headers.get("e2b-sandbox-id", "")) or _IN_PATH.match(unquote(path))
    return found[1] if found else None


def subject_in(body: bytes) -> str | None:
    """Find in a body what a new sandbox is to start from, or a Jupyter client to attach to."""
    return found[1].decode() if (found := _IN_BODY.search(body)) else None


def may_wake(method: str) -> bool:
    return method not in ("GET", "HEAD", "DELETE")


def is_cell(method: str, path: str) -> bool:
    return method == "POST" and path.endswith(("/executions", "/execute"))
