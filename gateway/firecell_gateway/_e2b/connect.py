"""The Connect protocol with its JSON codec: the frames of a stream, and the names of errors. Nothing here does I/O."""

import struct
from collections.abc import Iterator

import msgspec

from firecell._errors import InvalidRequest, RequestTooLarge
from firecell._models.parsing import MAX_JSON_REQUEST_BYTES

STREAM_TYPE = "application/connect+json"

_HEAD = struct.Struct(">BI")
_MESSAGE, _END = 0, 2
_NAMES = {
    400: "invalid_argument",
    401: "unauthenticated",
    403: "permission_denied",
    404: "not_found",
    405: "unimplemented",
    409: "failed_precondition",
    413: "invalid_argument",
    429: "resource_exhausted",
    502: "unavailable",
    503: "unavailable",
    504: "deadline_exceeded",
    507: "resource_exhausted",
}
_NAMES_BY_CODE = {"file-exists": "already_exists", "route-not-found": "unimplemented"}


def error_of(status: int, code: str, message: str) -> dict[str, str]:
    return {"code": _NAMES_BY_CODE.get(code) or _NAMES.get(status, "internal"), "message": message}


def frame(message: object, flags: int = _MESSAGE) -> bytes:
    return _HEAD.pack(flags, len(body := msgspec.json.encode(message))) + body


def last_frame(error: dict[str, str] | None = None) -> bytes:
    return frame({"error": error} if error else {}, _END)


class FrameReader:
    """A parser of a client's messages, from chunks that are cut anywhere. A frame is judged by its head alone."""

    def __init__(self, max_bytes: int = MAX_JSON_REQUEST_BYTES) -> None:
        self._max_bytes = max_bytes
        self._waiting = bytearray()

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        self._waiting += chunk
        while len(self._waiting) >= _HEAD.size:
            flags, size = _HEAD.unpack_from(self._waiting)
            if flags != _MESSAGE:
                raise InvalidRequest(f"a frame has the flags {flags}; send messages that are not compressed")
            if size > self._max_bytes:
                raise RequestTooLarge(f"a message is over {self._max_bytes:,} bytes")
            if len(self._waiting) < (end := _HEAD.size + size):
                return
            message = bytes(self._waiting[_HEAD.size : end])
            del self._waiting[:end]
            yield message

    def end(self) -> None:
        if self._waiting:
            raise InvalidRequest("the body ends inside a frame")
