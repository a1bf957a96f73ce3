"""Use the installed firecell as a user would, and save what it stores. `make` runs this in a release's environment."""

import contextlib
import importlib
import json
import lzma
import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import httpx

FIRECELL = [sys.executable, "-m", "firecell"]
TOKEN = "test-token"
# An edition belongs to its source's absolute path. This one is the same wherever a test runs.
CONFIG = """
[[data]]
name = "sales"
path = "/proc/self/cwd/sales"

[[upstreams]]
name = "service"
url = "http://service.invalid"
methods = ["GET", "POST"]
paths = ["/**"]
credential_env = "SERVICE_CREDENTIAL"

[hooks]
allow_uninspected = ["ports"]

[[hooks.before]]
command = ["sh", "-c", '''grep -q forbidden && d=deny || d=allow; echo "{\\"decision\\": \\"$d\\"}"''']
"""
VARIABLES = """
import dataclasses, enum, functools, os, random, sys
import numpy as np, pandas as pd

rows = [1, 2]
alias = {"rows": rows}
grid = np.arange(8192)
tail = grid[-2:]
frame = pd.DataFrame({"n": [1, 2], "word": ["a", "é"]})
environ, shell = os.environ, get_ipython()

def total():
    return sum(rows)

def counter(count=0):
    def step():
        nonlocal count
        count += 1
        return count
    return step

@functools.cache
def double(n):
    return 2 * n

class Colour(enum.Enum):
    RED = 1

@dataclasses.dataclass
class Point:
    x: int
    colour: Colour

class Refusal(Exception):
    def __init__(self, code):
        super().__init__(f"code {code}")
        self.code = code

step, point, refusal = counter(), Point(3, Colour.RED), Refusal(7)
step()
os.mkdir("work"); os.chdir("work")
with open("note.txt", "w") as file:
    file.write("kept")
os.chmod("note.txt", 0o640); os.utime("note.txt", (10**9, 10**9))
os.symlink("note.txt", "link"); os.link("note.txt", "twin")
with open("/tmp/holes", "wb") as holes:
    holes.seek(2**20); holes.write(b"end")
os.environ["SET_BY_CELL"] = "yes"
sys.path.append("/tmp/extra")
pd.set_option("display.max_rows", 7)
random.seed(1)
stage = "first"
"""
REFUSED_REQUEST = """
import contextlib, urllib.request
with contextlib.suppress(OSError):
    urllib.request.urlopen("http://refused.invalid")
!echo hello > /home/user/by-shell.txt
"""
RECIPE = """
run = ["echo built > /opt/built.txt"]
warm_up = "warmed = 'warm'"
env = {GREETING = "hello"}
"""


class Client(httpx.Client):
    def __init__(self, url, token=TOKEN):
        headers = {"Authorization": f"Bearer {token}", "X-API-Key": token}
        super().__init__(base_url=url, headers=headers, timeout=120, trust_env=False)

    def ask(self, method, path, **body):
        response = self.request(method, path, json=body or None)
        assert response.is_success, response.text
        return response.json() if response.content else None

    def run(self, box, code, status="ok", **request):
        run = self.ask("POST", f"/v1/sandboxes/{box}/executions", code=code, **request)
        assert run["status"] == status, run


def firecell(*arguments, exit_code=0, **variables):
    done = subprocess.run([*FIRECELL, *arguments], env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == exit_code, done.stderr
    return done.stdout


@contextlib.contextmanager
def gateway():
    Path("firecell.toml").touch()
    log = Path("gateway.log")
    arguments = ["serve", "--port=0", "--data-dir=data", "--backend=process", "--pool=0", "--config=firecell.toml"]
    environment = {**os.environ, "FIRECELL_TOKEN": TOKEN, "SERVICE_CREDENTIAL": "not-a-secret"}
    with log.open("w") as file:
        process = subprocess.Popen([*FIRECELL, *arguments], env=environment, stdout=file, stderr=file)
    with process:
        try:
            while "listening on " not in log.read_text():
                assert process.poll() is None, log.read_text()
                time.sleep(0.1)
            yield log.read_text().split("listening on ")[1].split()[0]
        finally:
            process.terminate()


def pack(folder, names, target):
    """An archive keeps the modes, hard links and empty folders that git would lose."""
    with tarfile.open(target, "w:xz") as archive:
        for name in names:
            archive.add(Path(folder, name), name)
    content = lzma.decompress(target.read_bytes())
    assert os.fsencode(Path(__file__).parents[2]) not in content
    assert b"/var/tmp/tmp." not in content


def save(value, target):
    target.write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n")


def fill_main_sandbox(tenant):
    box = tenant.ask(
        "POST",
        "/v1/sandboxes",
        env={"GIVEN": "at the start"},
        metadata={"team": "é"},
        ttl=900,
        limits={"memory_mb": 768, "disk_mb": 64},
        network={"allow": ["old.invalid"]},
        data=["sales"],
    )["id"]
    path = f"/v1/sandboxes/{box}"
    tenant.put(f"{path}/files/first-name.bin", content=bytes(range(256))).raise_for_status()
    tenant.ask("POST", f"{path}/move", source="first-name.bin", destination="upload.bin")
    tenant.get(f"{path}/files/upload.bin").raise_for_status()
    tenant.run(box, VARIABLES)
    headers = {"Idempotency-Key": "once"}
    tenant.post(f"{path}/executions", json={"code": "print(6 * 7)"}, headers=headers).raise_for_status()
    tenant.run(box, "print('é', file=sys.stderr); frame")
    tenant.run(box, "frame.plot.bar(x='word', y='n', figsize=(1, 1));")
    tenant.run(box, "rows.clear(); 1 / 0", "error", atomic=True)
    tenant.run(box, "'forbidden'", "error")
    tenant.run(box, REFUSED_REQUEST)
    tenant.ask("POST", f"{path}/commands", command="exit 3")
    checkpoint = tenant.ask("POST", f"{path}/checkpoints", name="first")["id"]
    tenant.run(box, "stage = 'undone'")
    tenant.ask("POST", f"{path}/rollback", checkpoint="first")
    context = tenant.ask("POST", f"{path}/contexts", cwd="report")["id"]
    tenant.run(box, "stage = 'second context'", context=context)
    tenant.run(box, "stage = 'last'; generator = (n for n in rows)")
    policy = {"allow": ["*.allowed.invalid"], "forwards": {"db": "db.invalid:5432"}, "upstreams": ["service"]}
    tenant.ask("PUT", f"{path}/network", **policy)
    token = tenant.ask("POST", f"{path}/tokens", name="sub-agent")["token"]
    link = tenant.ask("POST", f"{path}/links", port=8000, name="preview", embed_in="https://app.invalid")
    tenant.ask("POST", f"{path}/pause", accept_loss=True)
    link_path = httpx.URL(link["direct_url"]).path
    return {"main": box, "checkpoint": checkpoint, "context": context, "sandbox_token": token, "link": link_path}


def fill_other_sandboxes(operator):
    def create(**request):
        return operator.ask("POST", "/v1/sandboxes", **request)["id"]

    files_only = create(auto_resume=False, on_expiry="pause_files", pause_after=3600)
    operator.run(files_only, "lost = open('note.txt', 'w').write('only files')")
    operator.ask("POST", f"/v1/sandboxes/{files_only}/pause", keep_memory=False)

    ended = create(env={"GIVEN": "to the original"})
    operator.run(ended, "stage = 'outlived'")
    orphan = operator.ask("POST", f"/v1/sandboxes/{ended}/checkpoints")["id"]
    operator.ask("DELETE", f"/v1/sandboxes/{ended}")

    kernel = operator.ask("POST", "/api/kernels", name="python3")["id"]
    (jupyter,) = [one["id"] for one in operator.ask("GET", "/v1/sandboxes") if one["kernel_id"] == kernel]
    operator.run(jupyter, "stage = 'notebook'")
    operator.ask("POST", f"/v1/sandboxes/{jupyter}/pause")

    e2b = operator.ask("POST", "/sandboxes", templateID="base", secure=True, allow_internet_access=False)
    operator.put(f"/v1/sandboxes/{e2b['sandboxID']}/files/note.txt", content="by E2B").raise_for_status()
    operator.ask("POST", f"/sandboxes/{e2b['sandboxID']}/pause")
    sandboxes = {"files_only": files_only, "ended": ended, "jupyter": jupyter, "e2b": e2b["sandboxID"]}
    return {**sandboxes, "orphan": orphan, "kernel": kernel, "e2b_token": e2b["envdAccessToken"]}


def read_everything(operator, names):
    """The reply to each request that reads the store and wakes nothing."""
    main = f"/v1/sandboxes/{names['main']}"
    paths = ["/v1/sandboxes", "/v1/checkpoints", "/v1/keys", "/v1/audit?limit=1000", "/api/kernels"]
    paths += [f"{main}/{part}" for part in ("tokens", "links", "contexts", "executions")]
    replies = {path: operator.ask("GET", path) for path in paths}
    for record in replies[f"{main}/executions"]:
        path = f"{main}/executions/{record['id']}"
        replies[path] = operator.ask("GET", path)
    return replies


def store(target):
    """A gateway's store, with its outputs, carried snapshots, data editions and audit trail."""
    Path("firecell.toml").write_text(CONFIG)
    Path("sales/by-year").mkdir(parents=True)
    Path("sales/by-year/2025.csv").write_text("North,3\n")
    Path("sales/latest.csv").symlink_to("by-year/2025.csv")
    with gateway() as url:
        operator = Client(url)
        key, revoked, other = (operator.ask("POST", "/v1/keys", tenant=one, name="é") for one in ("acme", "acme", "b"))
        operator.ask("DELETE", f"/v1/keys/{revoked['id']}")
        names = {"key": key["token"], "revoked_key": revoked["token"], "other_key": other["token"]}
        names |= fill_main_sandbox(Client(url, key["token"])) | fill_other_sandboxes(operator)
    # The only change to what was written: the API makes no link that lasts as long as a fixture must.
    with contextlib.closing(sqlite3.connect("data/kept/store.sqlite3")) as database, database:
        database.execute(
            "UPDATE keys SET facts = json_set(facts, '$.expires_at', '2200-01-01T00:00:00Z') WHERE facts ->> 'port'"
        )
    Path("data/kept/gateway.lock").unlink()
    pack("data", ["kept", "audit", "editions"], target / "store.tar.xz")
    with gateway() as url:
        save({"names": names, "replies": read_everything(Client(url), names)}, target / "store.json")


def images(target):
    """The default image for gVisor and a recipe on top of it. Of the large files, only the names are kept."""
    Path("data/images").mkdir(parents=True, mode=0o700)
    layers = Path("../.layers").rename("data/images/.layers")
    large = [layer / "files" for layer in layers.iterdir()]
    Path("small.toml").write_text(RECIPE)
    build = ["image", "build", "--data-dir=data", "--no-snapshot"]
    firecell(*build, "--backend=gvisor", FIRECELL_RUNSC="/srv/runsc")
    firecell(*build, "--backend=process", "small.toml")
    for folder in filter(Path.exists, large):
        shutil.rmtree(folder)
        folder.mkdir()
    for file in [*Path("data").rglob("root.erofs"), Path("data/gvisor/runsc")]:
        file.unlink()
        file.touch(0o444)
    pack("data", ["images", "gvisor", "auto.json"], target / "images.tar.xz")
    save(json.loads(firecell("image", "list", "--data-dir=data", "--json")), target / "images.json")


def kernelspecs(target):
    """One for each route to a kernel, of which the first is embedded and the second is on a gateway."""
    install = ["kernel", "install", "--prefix=.", "--memory-mb=768", "--offer=*.csv"]
    config = {"XDG_CONFIG_HOME": os.path.abspath("config"), "FIRECELL_TOKEN": TOKEN}
    firecell(*install, "--name=embedded", "--backend=process", "--no-provisioner", **config)
    with gateway() as url:
        firecell(*install, "--name=remote", f"--url={url}", "--provisioner", **config)
    pack(".", ["share", "config"], target / "kernelspecs.tar.xz")


def evaluation(target):
    """The folder of a run in which one notebook passed, and one failed and had its state kept."""
    notebooks = {
        "passes": [
            "import pandas as pd; frame = pd.DataFrame({'n': [1.5, 2.5]}); frame",
            "frame.plot.bar(figsize=(1, 1));",
            "frame.to_csv('made.csv'); print(frame.n.sum())",
        ],
        "fails": ["kept = 1", "1 / 0"],
    }
    for name, sources in notebooks.items():
        cells = [{"cell_type": "code", "source": source, "metadata": {}, "outputs": []} for source in sources]
        save({"nbformat": 4, "nbformat_minor": 4, "metadata": {}, "cells": cells}, Path(f"{name}.ipynb"))
    names = [f"{name}.ipynb" for name in notebooks]
    firecell("eval", *names, "--out=out", "--backend=process", "--resume-failed", exit_code=1)
    for lock in Path("out").rglob("gateway.lock"):
        lock.unlink()
    pack(".", [*names, "out"], target / "eval.tar.xz")


def cluster(target):
    """A dump of a cluster's database, and its bucket. The release's own helpers start Ray, PostgreSQL and S3."""
    sys.path.insert(0, "/srv/firecell/tests")
    helpers = importlib.import_module("support.cluster" if Path(sys.path[0], "support").is_dir() else "cluster_support")
    with helpers.Ray() as ray, helpers.shared_cluster(ray, Path.cwd()) as running:
        url = running.gateway().url
        running.wait_until_whole()
        operator = Client(url)
        key = operator.ask("POST", "/v1/keys", tenant="acme")["token"]
        tenant = Client(url, key)
        request = {"env": {"GIVEN": "at the start"}, "metadata": {"team": "é"}, "network": {"allow": ["a.invalid"]}}
        box, ended = (tenant.ask("POST", "/v1/sandboxes", **request)["id"] for _ in range(2))
        path = f"/v1/sandboxes/{box}"
        tenant.run(box, "import os; stage = 'first'; print(open('note.txt', 'w').write('kept'))")
        tenant.ask("POST", f"{path}/checkpoints", name="first")
        tenant.run(box, "stage = 'last'")
        token = tenant.ask("POST", f"{path}/tokens")["token"]
        tenant.ask("POST", f"{path}/pause")
        tenant.ask("DELETE", f"/v1/sandboxes/{ended}")
        names = {"main": box, "ended": ended, "key": key, "sandbox_token": token}
        helpers.eventually(lambda: operator.ask("GET", "/v1/audit")["entries"][-1]["event"] == "ended")
        save({"names": names, "replies": read_everything(operator, names)}, target / "cluster.json")
        subprocess.run([helpers.POSTGRES.with_name("pg_dump"), "--file=database.sql", running.database], check=True)
        for stored in running.s3.list_objects_v2(Bucket="lake")["Contents"]:
            (file := Path("bucket", stored["Key"])).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(running.s3.get_object(Bucket="lake", Key=stored["Key"])["Body"].read())
    pack(".", ["database.sql", "bucket"], target / "cluster.tar.xz")


PARTS = [store, images, kernelspecs, evaluation, cluster]

if __name__ == "__main__":
    for part in PARTS:
        if part.__name__ in sys.argv[2:] or not sys.argv[2:]:
            Path(part.__name__).mkdir()
            with contextlib.chdir(part.__name__):
                part(Path(sys.argv[1]))
