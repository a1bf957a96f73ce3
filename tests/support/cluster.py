"""A real Ray cluster, PostgreSQL and S3 server on loopback. Nothing here asks anything of another host."""

import contextlib
import glob
import importlib.util
import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from firecell import Nodes
from support import TOKEN, Gateway, is_running, link_image, wait_for
from support.data import ACCESS_KEY, SECRET_KEY, WEED, free_ports, seaweed

POSTGRES = next(map(Path, sorted(glob.glob("/usr/lib/postgresql/*/bin/postgres"))[::-1]), None)
_HAS_NETWORK = any(name != "lo" and one.isup for name, one in psutil.net_if_stats().items())
WHY_NO_CLUSTER = (
    (not importlib.util.find_spec("ray") and "Ray is not installed: run .ci/cluster, or `uv sync --extra cluster`")
    or (not POSTGRES and "PostgreSQL is not installed: `apt-get install postgresql`")
    or (not WEED and "SeaweedFS is not installed: put `weed` on PATH, or name it in FIRECELL_TEST_WEED")
    or (_HAS_NETWORK and "Ray is run only where it can reach no other host: put tests/only_loopback before the command")
)
BACKEND = os.environ.get("FIRECELL_TEST_CLUSTER_BACKEND", "process")
# A worker that a busy machine stalls for two thirds of it is ended.
LEASE_S = 15
NODE_MEMORY_MB = 8192
RAY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # On any system, this makes Ray's address 127.0.0.1. It would otherwise look for the route to 8.8.8.8.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_enable_metrics_collection": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",
}


def eventually(condition):
    """Poll a condition slowly, for a long wait or a costly check."""
    return wait_for(lambda: condition() or time.sleep(0.2), 180)


class RayNode:
    def __init__(self, folder, **settings):
        settings = json.dumps({"temp_dir": str(folder), "memory": NODE_MEMORY_MB * 2**20, **settings})
        environment = {name: value for name, value in os.environ.items() if not name.upper().startswith("RAY_")}
        with (folder / "nodes.log").open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, Path(__file__).parent / "programs/cluster_node.py", settings],
                env=environment | RAY_ENVIRONMENT,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        said = self.process.stdout.readline()
        assert said, (folder / "nodes.log").read_text()
        self.id, self.address = json.loads(said).values()

    def processes(self):
        return [top := psutil.Process(self.process.pid), *top.children(recursive=True)]

    def worker(self):
        return next((one for one in self.processes() if _command_of(one).startswith("ray::Worker")), None)

    def guests(self):
        """Return the shim and all its descendants."""
        tops = [one for one in self.worker().children() if "firecell_guest" in _command_of(one)]
        return [one for top in tops for one in (top, *top.children(recursive=True))]

    def kill(self):
        """Kill Ray's own processes and the worker. The shim is left to clean up."""
        if self.process.poll() is None:
            guests = self.guests() if self.worker() else []
            for process in [one for one in self.processes() if one not in guests]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.communicate()
            wait_for(lambda: not any(map(is_running, guests)))


def _command_of(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return " ".join(process.cmdline())
    return ""


class Ray:
    """A head, which the gateways join, and a second node, which tests may kill."""

    def __enter__(self):
        # Short, because the paths of sockets are.
        self.folder = Path(tempfile.mkdtemp(prefix="fc-ray-", dir="/tmp"))
        self.head = RayNode(self.folder, gcs_server_port=free_ports(1)[0])
        self.second = RayNode(self.folder, gcs_address=self.head.address)
        return self

    def end_workers(self):
        for worker in filter(None, (one.worker() for one in (self.head, self.second) if one.process.poll() is None)):
            doomed = worker.children(recursive=True)
            worker.kill()
            wait_for(lambda doomed=doomed: not any(map(is_running, doomed)))

    def logs(self):
        return "".join(path.read_text() for path in self.folder.glob("session_latest/logs/worker-*.err"))

    def __exit__(self, *_):
        self.second.kill()
        self.head.kill()
        logs = self.logs()
        shutil.rmtree(self.folder)
        assert "Traceback" not in logs, re.sub(r".* INFO .*\n", "", logs)


@contextlib.contextmanager
def postgresql():
    """Start a PostgreSQL server, and yield its URL."""
    (port,), folder = free_ports(1), tempfile.mkdtemp(prefix="fc-postgres-", dir="/tmp")
    user = {"user": "nobody", "cwd": folder} if os.geteuid() == 0 else {}
    if user:
        shutil.chown(folder, "nobody")
    make = [POSTGRES.with_name("initdb"), "--no-sync", "--auth=trust", "--username=firecell", "-E", "UTF8", folder]
    subprocess.run(make, check=True, capture_output=True, env={"LC_ALL": "C"}, **user)
    run = [POSTGRES, "-D", folder, "-h", "127.0.0.1", "-p", str(port), "-k", folder, "-F"]
    ask = [POSTGRES.with_name("pg_isready"), "-q", "-h", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(run, stderr=subprocess.DEVNULL, env={"LC_ALL": "C"}, **user) as server:
        try:
            eventually(lambda: subprocess.run(ask).returncode == 0)
            yield f"postgresql://firecell@127.0.0.1:{port}/postgres"
        finally:
            server.send_signal(signal.SIGQUIT)
    shutil.rmtree(folder)


class Cluster:
    """Gateways on a Ray cluster, with one configuration."""

    def __init__(self, ray, folder, configuration="", *arguments):
        self.ray, self.folder, self.gateways = ray, folder, []
        (folder / "firecell.toml").write_text(configuration)
        self._arguments = [f"--config={folder}/firecell.toml", f"--data-dir={folder}/data", *arguments]
        if BACKEND != "process":
            link_image(folder / "data")

    def gateway(self, *arguments, **options):
        (folder := self.folder / f"gateway-{len(self.gateways)}").mkdir()
        environment = {**RAY_ENVIRONMENT, "LAKE_KEY": ACCESS_KEY, "LAKE_SECRET": SECRET_KEY, "PYTHONSAFEPATH": "1"}
        arguments = (f"--cluster={self.ray.head.address}", "--pool=1", *self._arguments, *arguments)
        (folder / "tornado.py").write_text("raise ImportError('a worker imports from the folder of its gateway')")
        with contextlib.chdir(folder):
            gateway = Gateway(folder, "--backend", BACKEND, *arguments, env=environment, **options)
        self.gateways.append(gateway)
        return gateway

    def sql(self, query, *values):
        import psycopg

        with psycopg.connect(self.database, autocommit=True) as connection:
            return connection.execute(query, values).fetchall()

    def live_gateways(self):
        return [one for one in self.gateways if one.process.poll() is None]

    def wait_until_whole(self):
        wanted = {(self.ray.head.id, "ready"), (self.ray.second.id, "ready")}
        for gateway in self.live_gateways():
            nodes = Nodes(gateway.url, TOKEN)
            eventually(lambda nodes=nodes: {(one.id, one.state) for one in nodes.list()} == wanted)

    def close(self):
        with contextlib.ExitStack() as closing:
            closing.callback(self.ray.end_workers)
            for gateway in self.gateways:
                closing.push(gateway)


@contextlib.contextmanager
def shared_cluster(ray, folder, configuration=""):
    """Yield a cluster with a database and a bucket."""
    (folder / "s3").mkdir()
    with postgresql() as database, seaweed(folder / "s3") as s3:
        own = f"""
            [cluster]
            database = "{database}"
            lease = {LEASE_S}
            [cluster.s3]
            bucket = "lake"
            prefix = "firecell"
            endpoint = "{s3.meta.endpoint_url}"
            access_key_env = "LAKE_KEY"
            secret_key_env = "LAKE_SECRET"
        """
        services = [url.split("/")[2].rpartition("@")[2] for url in (database, s3.meta.endpoint_url)]
        services.append(ray.head.address)
        # The widest that an operator could allow.
        opened = [f"--allow-private={one}" for one in services]
        with contextlib.closing(Cluster(ray, folder, configuration + own, *opened)) as cluster:
            cluster.database, cluster.s3, cluster.services = database, s3, services
            yield cluster
