"""One data directory, and the gateways that follow one another in it."""

import contextlib
import signal

import psutil

from support import Gateway, cgroups_of, is_running, wait_for


class Site:
    """A data directory whose gateway can be restarted. On exit, no process, cgroup or socket may be left."""

    def __init__(self, folder, backend):
        self.folder = folder
        self.backend = backend
        self.gateway = None
        self.kept = folder / "data/kept"
        self._processes = set()
        self._cgroups = set()

    def start(self, *arguments, **options):
        self.gateway = Gateway(self.folder, f"--backend={self.backend}", "--pool=0", *arguments, **options)
        self.http = self.gateway.http

    def stop(self, how=signal.SIGKILL):
        self.running()
        gateway, self.gateway = self.gateway, None
        with gateway:
            gateway.process.send_signal(how)
            assert gateway.process.wait(60) == (-how if how == signal.SIGKILL else 0)

    def restart(self, *arguments):
        self.stop()
        self.start(*arguments)

    def running(self):
        """Return the processes that gateways have started or left behind, and their descendants."""
        if self.gateway:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._processes.update(self.gateway.descendants())
        for process in list(filter(is_running, self._processes)):
            with contextlib.suppress(psutil.NoSuchProcess, OSError):
                self._processes.update(process.children(recursive=True))
                self._cgroups.update(cgroups_of([process]))
        return set(filter(is_running, self._processes))

    def ask(self, method, path, status=None, headers=None, **body):
        response = self.http.request(method, f"/v1/{path}", json=body or None, headers=headers)
        assert response.status_code == status if status else response.is_success, response.text
        return response.json() if response.content else None

    def create(self, **request):
        return self.ask("POST", "sandboxes", **request)["id"]

    def run(self, box, code, key=None, **request):
        headers = {"Idempotency-Key": key} if key else None
        return self.ask("POST", f"sandboxes/{box}/executions", headers=headers, code=code, **request)

    def value(self, box, expression):
        run = self.run(box, f"print({expression})")
        assert run["status"] == "ok", run["error"]
        return run["stdout"].strip()

    def submit(self, box, code, **request):
        headers = {"Prefer": "respond-async"}
        return self.ask("POST", f"sandboxes/{box}/executions", headers=headers, code=code, **request)["id"]

    def begin(self, box, code, **request):
        """Start a cell, and return once it is running. Its output begins with a line `begun`."""
        cell = self.submit(box, f"print('begun', flush=True)\n{code}", **request)
        wait_for(lambda: self.http.get(f"/v1/sandboxes/{box}/executions/{cell}/output").text)
        return cell

    def outcome(self, box, cell):
        return self.ask("GET", f"sandboxes/{box}/executions/{cell}?wait=true")

    def write(self, box, path, text=""):
        self.http.put(f"/v1/sandboxes/{box}/files/{path}", content=text).raise_for_status()

    def states(self):
        return {one["id"]: one["state"] for one in self.ask("GET", "sandboxes")}

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        try:
            if self.gateway:
                self.stop(signal.SIGTERM)
            if failure is None:
                wait_for(lambda: not self.running())
                assert [path for path in self._cgroups if path.parent.exists()] == []
                assert list(self.folder.glob("data/run/*")) == []
        finally:
            for process in self.running():
                with contextlib.suppress(psutil.NoSuchProcess):
                    # A supervisor cleans up when the process above it ends.
                    if process.parent() not in self._processes:
                        process.kill()
