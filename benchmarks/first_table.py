"""Time from asking for a sandbox to holding a first pandas table, beside Jupyter Kernel Gateway.

    uv run --group bench python benchmarks/first_table.py

Both servers are started on loopback from this environment, with no pool, and take turns. Each trial opens a new
connection, creates a kernel, runs the same cell and checks the answer. Deleting the kernel is not timed.
"""

import argparse
import asyncio
import contextlib
import json
import os
import platform
import secrets
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

from tornado.httpclient import AsyncHTTPClient, HTTPClientError, HTTPRequest
from tornado.websocket import websocket_connect

TARGET_RATIO = 10
CELL = "import pandas as pd\npd.DataFrame({'region': ['North', 'South'], 'sales': [3.5, 4.25]})"
TOKEN = secrets.token_hex(16)
SETTLE_S = 0.5


class Server:
    name = scheme = ready_path = ""

    def __init__(self):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.headers = {"Authorization": f"{self.scheme} {TOKEN}"}

    @contextlib.asynccontextmanager
    async def running(self, folder):
        environment = {**os.environ, "HOME": folder, "FIRECELL_TOKEN": TOKEN, "KG_AUTH_TOKEN": TOKEN}
        log = Path(folder, f"{self.name}.log")
        with log.open("wb") as output:
            process = await asyncio.create_subprocess_exec(
                *self.command(), env=environment, cwd=folder, stdout=output, stderr=subprocess.STDOUT
            )
        try:
            for _ in range(600):
                with contextlib.suppress(OSError, HTTPClientError):
                    await self.fetch("GET", self.ready_path)
                    break
                await asyncio.sleep(0.1)
            else:
                sys.exit(f"{self.name} did not start:\n{log.read_text()}")
            yield
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.terminate()
            await process.wait()

    async def fetch(self, method, path, body=None):
        url = f"http://127.0.0.1:{self.port}{path}"
        payload = None if body is None else json.dumps(body)
        response = await AsyncHTTPClient().fetch(url, method=method, headers=self.headers, body=payload)
        return json.loads(response.body or "null")

    async def trial(self):
        started = time.perf_counter()
        path, html = await self.first_table()
        elapsed_ms = (time.perf_counter() - started) * 1000
        if "<td>4.25</td>" not in html:
            sys.exit(f"{self.name} gave a wrong table: {html}")
        await self.fetch("DELETE", path)
        await asyncio.sleep(SETTLE_S)
        return elapsed_ms


class Firecell(Server):
    name, scheme, ready_path = "firecell", "Bearer", "/healthz"

    def __init__(self, backend="process", *options):
        super().__init__()
        self.options = [f"--backend={backend}", *options]

    def command(self):
        return [sys.executable, "-m", "firecell", "serve", f"--port={self.port}", "--pool=0", *self.options]

    async def first_table(self):
        return await self.table_of(f"/v1/sandboxes/{(await self.fetch('POST', '/v1/sandboxes', {}))['id']}", CELL)

    async def table_of(self, path, code):
        execution = await self.fetch("POST", f"{path}/executions", {"code": code})
        return path, execution["results"][0]["mime"]["text/html"]


class KernelGateway(Server):
    name, scheme, ready_path = "Kernel Gateway", "token", "/api/kernelspecs"

    def command(self):
        return [sys.executable, "-m", "kernel_gateway", "--ip=127.0.0.1", f"--port={self.port}"]

    async def first_table(self, code=CELL):
        path = f"/api/kernels/{(await self.fetch('POST', '/api/kernels', {}))['id']}"
        url = f"ws://127.0.0.1:{self.port}{path}/channels"
        channels = await websocket_connect(HTTPRequest(url, headers=self.headers))
        header = {"msg_id": uuid.uuid4().hex, "msg_type": "execute_request", "session": "bench", "version": "5.3"}
        request = {"header": header, "parent_header": {}, "metadata": {}, "content": {"code": code, "silent": False}}
        await channels.write_message(json.dumps({"channel": "shell", **request}))
        while (message := json.loads(await channels.read_message()))["msg_type"] != "execute_result":
            pass
        channels.close()
        return path, message["content"]["data"]["text/html"]


async def measure(trials):
    servers = [Firecell(), KernelGateway()]
    times = {server.name: [] for server in servers}
    async with contextlib.AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        for server in servers:
            await stack.enter_async_context(server.running(folder))
            # Fills the page cache and the peer's own caches.
            await server.trial()
        for _ in range(trials):
            for server in servers:
                times[server.name].append(await server.trial())
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=20)
    trials = parser.parse_args().trials
    times = asyncio.run(measure(trials))
    print(f"{trials} trials, {os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    for name, samples in times.items():
        p95 = statistics.quantiles(samples, n=20, method="inclusive")[-1]
        print(f"{name:15} median {statistics.median(samples):7.0f} ms   p95 {p95:7.0f} ms")
    ratio = statistics.median(times["Kernel Gateway"]) / statistics.median(times["firecell"])
    print(f"firecell is {ratio:.1f} times faster; the target is {TARGET_RATIO}")
    return 0 if ratio >= TARGET_RATIO else 1


if __name__ == "__main__":
    sys.exit(main())
