"""Bring up the loopback of a new network namespace, and stand in for every outside server, at port 9000."""

import fcntl
import socket
import struct
from http.server import BaseHTTPRequestHandler, HTTPServer

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


class Anything(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"[]")


with socket.socket() as any_socket:
    fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
with HTTPServer(("127.0.0.1", 9000), Anything) as server:
    print("ready", flush=True)
    server.serve_forever()
