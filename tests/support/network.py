"""Servers on loopback for sandboxes to reach."""

import contextlib
import functools
import hashlib
import http.server
import json
import socketserver
import threading


class Web(http.server.SimpleHTTPRequestHandler):
    """A handler that serves a folder, and under /echo says what it was sent."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        return self.do_POST() if self.path.startswith("/echo") else super().do_GET()

    def do_POST(self):
        digest = hashlib.sha256(self.rfile.read(int(self.headers.get("Content-Length", 0)))).hexdigest()
        body = json.dumps({"path": self.path, "sha256": digest, "key": self.headers["Authorization"]}).encode()
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_request(self, *_):
        self.server.seen.append((self.command, self.path, self.headers["Authorization"]))

    def log_message(self, *_):
        pass


class UppercaseHandler(socketserver.BaseRequestHandler):
    """A TCP echo in capitals. It greets first, like a database, and writes once more after the client's EOF."""

    def handle(self):
        self.request.sendall(b"hi")
        while data := self.request.recv(2**16):
            self.request.sendall(data.upper())
        self.request.sendall(b"bye")


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def handle_error(self, *_):
        """Stay quiet, since connections are cut on purpose."""


@contextlib.contextmanager
def serving(handler, tls=None, **options):
    with _Server(("127.0.0.1", 0), functools.partial(handler, **options)) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.seen, server.port = [], server.server_address[1]
        server.place = f"127.0.0.1:{server.port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
