"""Jupyter messages as the agent holds them: the channel, header, parent header, metadata, content and buffers.

The tests here search a message's bytes, which is faster than parsing. A kernel that lies spoils only its own answer.
"""

import json
import uuid
from collections.abc import Sequence

MESSAGE_PARTS = 5


def is_cell_reply(message: Sequence[bytes]) -> bool:
    return b'"execute_reply"' in message[1]


def is_cell_status(message: Sequence[bytes]) -> bool:
    return b'"status"' in message[1] and b'"execute_request"' in message[2]


def is_cell_idle(message: Sequence[bytes]) -> bool:
    return is_cell_status(message) and b'"idle"' in message[4]


def is_cell_busy(message: Sequence[bytes]) -> bool:
    return is_cell_status(message) and b'"busy"' in message[4]


def agent_request(kind: str, content: object) -> list[bytes]:
    """Make a request of the agent's own to a Python kernel. It has no channel yet."""
    header = {"msg_id": uuid.uuid4().hex, "msg_type": kind, "session": "agent", "version": "5.4"}
    return [json.dumps(part).encode() for part in (header, {}, {}, content)]
