"""A WebSocket client for a gateway's kernels, which frames its messages with jupyter_server's own code."""

import json
import uuid

from jupyter_server.services.kernels.connection import base as framings
from websockets.sync.client import connect

from support import TOKEN

V1 = "v1.kernel.websocket.jupyter.org"
PARTS = ("header", "parent_header", "metadata", "content")


def pack(value):
    return json.dumps(value).encode()


def text_of(messages, name="stdout"):
    streams = [one["content"] for one in messages if one["header"]["msg_type"] == "stream"]
    return "".join(stream["text"] for stream in streams if stream["name"] == name)


def contents(messages, kind):
    return [one["content"] for one in messages if one["header"]["msg_type"] == kind]


def reply_of(messages):
    (reply,) = [
        one["content"] for one in messages if one["header"]["msg_type"].endswith("_reply") and one["channel"] != "iopub"
    ]
    return reply


def channels_url(gateway, kernel_id):
    return f"ws{gateway.url.removeprefix('http')}/api/kernels/{kernel_id}/channels"


class Client:
    def __init__(self, gateway, kernel_id, v1=False, session=None, token=TOKEN, **options):
        self.session = session or uuid.uuid4().hex
        self.seen = []
        self.binary_frames = 0
        self._connecting = connect(
            f"{channels_url(gateway, kernel_id)}?session_id={self.session}",
            additional_headers={"Authorization": f"token {token}"},
            subprotocols=[V1] if v1 else None,
            proxy=None,
            close_timeout=1,
            **{"max_size": None if v1 else 10 * 2**20, **options},
        )
        self.socket = self._connecting.__enter__()

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        self._connecting.__exit__(*failure)

    def message(self, kind, content, channel="shell", **header):
        header = {"msg_id": uuid.uuid4().hex, "msg_type": kind, "session": self.session, "version": "5.4", **header}
        return {"channel": channel, "header": header, "parent_header": {}, "metadata": {}, "content": content}

    def send(self, kind, content=None, channel="shell", buffers=(), **header):
        message = self.message(kind, content or {}, channel, **header)
        if self.socket.subprotocol:
            parts = [*(pack(message[name]) for name in PARTS), *buffers]
            self.socket.send(framings.serialize_msg_to_ws_v1(parts, channel))
        elif buffers:
            self.socket.send(framings.serialize_binary_message({**message, "buffers": buffers}))
        else:
            self.socket.send(json.dumps(message))
        return message["header"]["msg_id"]

    def receive(self):
        frame = self.socket.recv(timeout=60)
        self.binary_frames += isinstance(frame, bytes)
        if self.socket.subprotocol:
            channel, parts = framings.deserialize_msg_from_ws_v1(frame)
            message = {
                "channel": channel,
                **dict(zip(PARTS, map(json.loads, parts), strict=False)),
                "buffers": parts[4:],
            }
        else:
            message = json.loads(frame) if isinstance(frame, str) else framings.deserialize_binary_message(frame)
        self.seen.append(message)
        return message

    def until(self, kind, parent=None, **content):
        """Return the first such message, which may have come already."""
        position = 0
        while True:
            message = self.seen[position] if position < len(self.seen) else self.receive()
            position += 1
            is_child = parent in (None, message["parent_header"].get("msg_id"))
            if message["header"]["msg_type"] == kind and is_child and content.items() <= message["content"].items():
                return message

    def until_text(self, text):
        while text not in text_of(self.seen):
            self.receive()

    def finish(self, message_id, reply="execute_reply"):
        """Wait for a request to finish, and return the messages that it caused."""
        self.until("status", message_id, execution_state="idle")
        if reply:
            self.until(reply, message_id)
        return [one for one in self.seen if one["parent_header"].get("msg_id") == message_id]

    def submit(self, code, **header):
        return self.send("execute_request", {"code": code, "silent": False, "allow_stdin": True}, **header)

    def start(self, code):
        """Start a cell, and return once it is running."""
        message_id = self.submit(f"print('started', flush=True)\n{code}")
        self.until("stream", message_id)
        return message_id

    def run(self, code):
        return self.finish(self.submit(code))

    def ask(self, name, content=None, channel="shell"):
        return reply_of(self.finish(self.send(f"{name}_request", content, channel), f"{name}_reply"))
