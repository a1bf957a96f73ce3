"""firecell and its peers, each on loopback and from this Python environment."""

import contextlib
import http.client
import json
import os
import secrets
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

from jupyter_client.manager import start_new_kernel
from websockets.sync.client import connect

TOKEN = secrets.token_hex(16)
PATIENCE_S = 180


def expect(is_right, what):
    """Fail on a wrong answer, so that a quick one cannot count."""
    if not is_right:
        sys.exit(f"wrong answer: {what!s:.2000}")


def environment(home):
    """Return the environment without the user's settings for firecell, Jupyter, IPython or matplotlib."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("FIRECELL", "JUPYTER", "XDG"))}
    return {**kept, "HOME": str(home)}


class Client:
    """One connection, kept alive."""

    def __init__(self, server):
        self.server = server
        self.connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE_S)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.connection.close()

    def send(self, method, path, body=None, headers=()):
        self.connection.request(method, path, body, {**self.server.headers, **dict(headers)})
        response = self.connection.getresponse()
        if response.status >= 300:
            sys.exit(f"{self.server.name} answered {method} {path} with {response.status}: {response.read()!r}")
        return response

    def fetch(self, method, path, body=None):
        payload = None if body is None else json.dumps(body).encode()
        return json.loads(self.send(method, path, payload).read() or "null")


class Server:
    name = scheme = ready_path = ""

    def __init__(self):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.headers = {"Authorization": f"{self.scheme} {TOKEN}"}

    @contextlib.contextmanager
    def running(self, folder):
        variables = {**environment(folder), "FIRECELL_TOKEN": TOKEN, "KG_AUTH_TOKEN": TOKEN}
        log = Path(folder, f"{self.port}.log")
        with log.open("wb") as output:
            self.process = subprocess.Popen(self.command(), env=variables, cwd=folder, stdout=output, stderr=output)
        try:
            while not self._is_up():
                if self.process.poll() is not None:
                    sys.exit(f"{self.name} did not start:\n{log.read_text()}")
                time.sleep(0.1)
            yield self
        finally:
            self.process.terminate()
            self.process.wait()

    def fetch(self, method, path, body=None):
        with Client(self) as client:
            return client.fetch(method, path, body)

    def wait_until_rested(self):
        """Wait until it has no work of its own left."""

    def _is_up(self):
        with contextlib.suppress(ConnectionError):
            self.fetch("GET", self.ready_path)
            return True
        return False


class Firecell(Server):
    scheme, ready_path = "Bearer", "/healthz"

    def __init__(self, backend, data_dir, pool=0, options=()):
        super().__init__()
        self.name, self.pool = backend, pool
        self.options = [f"--backend={backend}", f"--data-dir={data_dir}", f"--pool={pool}", *options]

    def command(self):
        return [sys.executable, "-m", "firecell", "serve", f"--port={self.port}", "--on-stop=destroy", *self.options]

    def wait_until_rested(self):
        while self.fetch("GET", "/healthz")["pool"] < self.pool:
            time.sleep(0.05)

    def create(self, client):
        return f"/v1/sandboxes/{client.fetch('POST', '/v1/sandboxes', {})['id']}"

    def run(self, client, path, code):
        execution = client.fetch("POST", f"{path}/executions", {"code": code})
        expect(execution["status"] == "ok", execution)
        return execution

    def first_result(self, code):
        """Run a cell in a new sandbox. Return its path and the result's bundle, with a chart under `chart`."""
        with Client(self) as client:
            (result,) = self.run(client, path := self.create(client), code)["results"]
        return path, {**result["mime"], "chart": result.get("chart")}


class KernelGateway(Server):
    name, scheme, ready_path = "Kernel Gateway", "token", "/api/kernelspecs"

    def command(self):
        # It would give up on a kernel that is slow because 49 others are starting.
        patience = f"--MappingKernelManager.kernel_info_timeout={PATIENCE_S}"
        return [sys.executable, "-m", "kernel_gateway", "--ip=127.0.0.1", f"--port={self.port}", patience]

    def first_result(self, code):
        path = f"/api/kernels/{self.fetch('POST', '/api/kernels', {})['id']}"
        header = {"msg_id": uuid.uuid4().hex, "msg_type": "execute_request", "session": "bench", "version": "5.3"}
        request = {"header": header, "parent_header": {}, "metadata": {}, "content": {"code": code, "silent": False}}
        options = {"additional_headers": self.headers, "open_timeout": PATIENCE_S, "ping_interval": None, "proxy": None}
        with connect(f"ws://127.0.0.1:{self.port}{path}/channels", close_timeout=0, **options) as channels:
            channels.send(json.dumps({"channel": "shell", **request}))
            while "data" not in (message := json.loads(channels.recv(PATIENCE_S)))["content"]:
                expect(message["msg_type"] != "error", message)
        return path, message["content"]["data"]


class PlainTornado(Server):
    name, ready_path = "Tornado", "/ready"

    def command(self):
        return [sys.executable, Path(__file__).with_name("plain_tornado.py"), str(self.port)]


@contextlib.contextmanager
def bare_kernel(folder):
    """Yield a function that runs a cell through jupyter_client, and returns its messages."""
    manager, client = start_new_kernel(env=environment(folder), cwd=folder, stderr=subprocess.DEVNULL)

    def run(code):
        client.execute(code)
        messages = []
        while (message := client.get_iopub_msg(timeout=PATIENCE_S))["content"].get("execution_state") != "idle":
            messages.append(message)
        return [*messages, client.get_shell_msg(timeout=PATIENCE_S)]

    try:
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
