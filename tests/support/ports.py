"""A client for a sandbox's ports."""

import json
import socket
from urllib.parse import urlsplit

import httpx
from websockets.sync.client import connect

from support import TOKEN
from support.programs.port_app import PORT


class PortClient:
    """An HTTP and WebSocket client that dials loopback for any host name, as a browser does under localhost."""

    def __init__(self, url, **headers):
        self.parts = urlsplit(url)
        self.headers = {name.replace("_", "-"): value for name, value in headers.items()}
        self.prefix = self.parts.path.rstrip("/")
        self.http = httpx.Client(
            base_url=f"http://127.0.0.1:{self.parts.port}{self.prefix}",
            headers={"Host": self.parts.netloc, **self.headers},
            timeout=60,
            trust_env=False,
            verify=False,
            limits=httpx.Limits(max_keepalive_connections=0),
        )

    @classmethod
    def by_token(cls, gateway, sandbox_id, port=PORT, token=TOKEN):
        return cls(f"{gateway.url}/v1/sandboxes/{sandbox_id}/ports/{port}/", Authorization=f"Bearer {token}")

    @classmethod
    def by_cookie(cls, link):
        return cls(link.url, Cookie=f"firecell-link={secret_of(link)}")

    def socket(self, path="/socket", **options):
        dialled = socket.create_connection(("127.0.0.1", self.parts.port))
        url = f"ws://{self.parts.netloc}{self.prefix}{path}"
        return connect(url, sock=dialled, additional_headers=self.headers, max_size=None, proxy=None, **options)

    def replying(self, *headers, status=200):
        return self.http.get("/echo", params={"reply": json.dumps(headers), "status": status})


def secret_of(link):
    return link.url.rpartition("=")[2]
