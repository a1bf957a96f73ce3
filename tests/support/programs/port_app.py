"""A web app for tests to run in a sandbox. On a second port, it replies with whatever bytes it is sent."""

import asyncio
import contextlib
import hashlib
import json
from pathlib import Path

from tornado.iostream import StreamClosedError
from tornado.web import Application, RequestHandler, stream_request_body
from tornado.websocket import WebSocketHandler

PORT, RAW_PORT = 8000, 8001
PAGE = """<!doctype html><title>Preview</title><link rel="stylesheet" href="{0}style.css">
<h1>A page from a sandbox</h1><p id="fetched"></p><p id="socket"></p><script type="module" src="{0}app.js"></script>"""
SCRIPT = """
const here = new URL(".", import.meta.url)
const told = await (await fetch(here + "echo", {method: "PUT", headers: {"X-App": "1"}, body: "hi"})).json()
fetched.textContent = `fetch: ${told.method} as ${window.origin}`
const line = new WebSocket(here.href.replace("http", "ws") + "socket")
line.onopen = () => line.send("hello")
line.onmessage = event => socket.textContent = `WebSocket: ${event.data}`
"""
FILES = {
    "": ("text/html", PAGE.format("/")),
    "relative": ("text/html", PAGE.format("./")),
    "style.css": ("text/css", "body { font-family: sans-serif; background: rgb(230, 240, 255) }"),
    "app.js": ("text/javascript", SCRIPT),
    "secret.js": ("text/javascript", "window.stolen = true"),
}
state = {"seen": [], "flooded": 0, "flooding": False}
released = asyncio.Event()


class Files(RequestHandler):
    def get(self, name):
        kind, text = FILES.get(name, ("text/plain", "missing"))
        self.set_status(200 if name in FILES else 404)
        self.set_header("Content-Type", kind)
        # As a careless development server does.
        self.set_header("Access-Control-Allow-Origin", "*")
        self.set_header("Cache-Control", "max-age=600")
        self.write(text)

    head = get


@stream_request_body
class Echo(RequestHandler):
    def prepare(self):
        self.digest = hashlib.sha256()

    def data_received(self, chunk):
        self.digest.update(chunk)

    def get(self):
        request = self.request
        state["seen"].append(request.uri)
        self.set_status(int(self.get_query_argument("status", 200)))
        for name, value in json.loads(self.get_query_argument("reply", "[]")):
            self.add_header(name, value)
        headers = {name.lower(): value for name, value in request.headers.items()}
        self.write(
            {"method": request.method, "uri": request.uri, "headers": headers, "sha256": self.digest.hexdigest()}
        )

    post = put = patch = delete = options = get


class State(RequestHandler):
    def get(self):
        self.write(state)

    def post(self):
        released.set()
        released.clear()


class Events(RequestHandler):
    async def get(self):
        waiting = asyncio.create_task(released.wait())
        self.write("first\n")
        await self.flush()
        await waiting
        self.write("second\n")


class Flood(RequestHandler):
    async def get(self):
        state.update(flooded=0, flooding=True)
        with contextlib.suppress(StreamClosedError):
            while state["flooded"] < 2**30:
                self.write(bytes(2**18))
                await self.flush()
                state["flooded"] += 2**18
        state["flooding"] = False


class Socket(WebSocketHandler):
    def check_origin(self, origin):
        return "careful" not in self.request.query or super().check_origin(origin)

    def select_subprotocol(self, offered):
        return offered[-1] if offered else None

    def open(self):
        state["seen"].append(self.request.uri)

    def on_message(self, message):
        if message == "close":
            self.close(4001, "as asked")
        else:
            self.write_message(message.upper(), binary=isinstance(message, bytes))


async def reply_as_told(reader, writer):
    head = await reader.readuntil(b"\r\n\r\n")
    writer.write(await reader.readexactly(int(head.lower().split(b"content-length: ")[1].split()[0])))
    writer.close()


async def main():
    pages = {"/echo.*": Echo, "/state": State, "/events": Events, "/flood": Flood, "/socket": Socket, "/(.*)": Files}
    Application(list(pages.items())).listen(PORT, "127.0.0.1")
    async with await asyncio.start_server(reply_as_told, "127.0.0.1", RAW_PORT) as server:
        print("ready", flush=True)
        await server.serve_forever()


def start_in(box):
    box.files.write("app.py", Path(__file__).read_text())
    run = box.run(
        "from subprocess import *; print(Popen(['python', 'app.py'], stdout=PIPE, stderr=DEVNULL).stdout.readline())"
    )
    assert "ready" in run.stdout, run
    return box


if __name__ == "__main__":
    asyncio.run(main())
