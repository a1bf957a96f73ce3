"""Data sources without a sandbox, and a real S3 server on loopback."""

import asyncio
import contextlib
import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

import botocore.session
import msgspec
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from firecell._config.data import DataSource
from firecell._datasources.sources import DataSources
from support import wait_for

WEED = os.environ.get("FIRECELL_TEST_WEED") or shutil.which("weed")
ACCESS_KEY, SECRET_KEY = "reader-of-tests", "canary-secret-of-the-bucket"


def source(name="set", **settings):
    return msgspec.convert({"name": name, **settings}, DataSource, dec_hook=lambda _, path: path)


@contextlib.contextmanager
def library(data_dir, *sources, in_use=(), is_gateway=False):
    """Yield a function from a name to the folder that a new sandbox would mount, with old versions removed."""
    with asyncio.Runner() as runner:
        data = DataSources(sources, data_dir, is_gateway, lambda: in_use)

        async def grant(name, tenant):
            data.begin_sweeping()
            (version,) = await data.grant([name], tenant)
            await data._sweeping.join()
            return version

        def files(name="set", tenant="default"):
            files.version = runner.run(grant(name, tenant))
            return files.version.files(data_dir)

        try:
            yield files
        finally:
            runner.run(data.close())


def copy_of(data_dir, one):
    with library(data_dir, one) as files:
        return contents(files())


def contents(folder):
    def describe(path):
        return f"-> {path.readlink()}" if path.is_symlink() else "folder" if path.is_dir() else path.read_text()

    return {str(path.relative_to(folder)): describe(path) for path in folder.rglob("*")}


def free_ports(count):
    with contextlib.ExitStack() as opened:
        return [opened.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def seaweed(folder):
    """Start SeaweedFS and yield a client. The server has the bucket `lake`."""
    credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
    identities = [
        {"name": "tests", "credentials": credentials, "actions": ["Admin", "Read", "List", "Write"]},
        {"name": "anonymous", "actions": ["Read:open", "List:open"]},
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    options = "-ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none -dir=. -volume.max=100"
    options += " -master.volumeSizeLimitMB=16 -volume.minFreeSpace=1MiB -s3 -s3.config=s3.json -s3.port.iceberg=0"
    options += " -s3.localSocket=s3.sock -filer.localSocket=filer.sock"
    command = [WEED, "server", *options.split(), *(f"-{name}={port}" for name, port in ports.items())]
    client = botocore.session.Session().create_client(
        "s3",
        region_name="us-east-1",
        endpoint_url=f"http://127.0.0.1:{ports['s3.port']}",
        aws_access_key_id=ACCESS_KEY,
        aws_secret_access_key=SECRET_KEY,
        config=Config(defaults_mode="legacy", proxies={}, retries={"total_max_attempts": 1}),
    )

    def has_made_bucket():
        assert server.poll() is None, (folder / "log").read_text()
        with contextlib.suppress(BotoCoreError, ClientError):
            return client.create_bucket(Bucket="lake")
        return None

    with (folder / "log").open("wb") as log:
        server = subprocess.Popen(command, cwd=folder, env={"TMPDIR": folder}, stdout=log, stderr=log)
    with server, contextlib.closing(client):
        try:
            wait_for(has_made_bucket, 90)
            yield client
        finally:
            server.kill()
            for name, port in ports.items():
                Path(f"/tmp/seaweedfs-{name.partition('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)
