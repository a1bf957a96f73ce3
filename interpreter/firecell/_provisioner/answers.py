"""Messages that the keeper makes up."""

import uuid

from firecell._core.envelopes import Envelope, made_up

_SESSION = str(uuid.uuid4())


def published(parent: bytes, kind: str, content: object) -> Envelope:
    return made_up(_SESSION, "iopub", kind, parent, content)


def reply(channel: str, request_type: str, parent: bytes, content: dict[str, object]) -> Envelope:
    if request_type == "execute_request":
        content = {"execution_count": None, **content}
    return made_up(_SESSION, channel, f"{request_type.removesuffix('_request')}_reply", parent, content)


def own_request(session: str, channel: str, kind: str, content: object) -> Envelope:
    return made_up(session, channel, kind, b"{}", content)


def error_content(name: str, message: str) -> dict[str, object]:
    return {"ename": name, "evalue": message, "traceback": [f"{name}: {message}"]}
