"""S3 prefixes, against SeaweedFS and against a server that lies."""

import asyncio
import base64
import contextlib
import hashlib
import http.server
import os
import signal
import socket
import subprocess
import threading
import urllib.parse

import pytest

from firecell import DataUnavailable
from firecell._cluster.bucket import Bucket
from firecell._config import Config
from firecell._datasources.sources import DataSources
from support import FIRECELL, firecell
from support.data import ACCESS_KEY, SECRET_KEY, WEED, contents, copy_of, library, seaweed, source

KEYS = {"access_key_env": "LAKE_KEY", "secret_key_env": "LAKE_SECRET"}
SEARCH = """
import glob, os, pandas as pd
seen = [open(name, 'rb').read() for name in ('/proc/self/environ', '/proc/self/mountinfo', *glob.glob('/data/*/*'))]
print(pd.read_csv('/data/trips/may.csv').km.sum(), any(b'canary' + b'-secret' in one for one in seen))
"""


class Scripted(http.server.BaseHTTPRequestHandler):
    """Lists its server's `objects`, each as of one byte, and notes every request. It first gives its `refusals`."""

    def do_GET(self):
        self.server.asked.append(self.path)
        path, _, query = self.path.partition("?")
        if self.server.refusals:
            self.refuse(*self.server.refusals.pop())
            return
        if "list-type" in query:
            item = "<Contents><Key>{}</Key><ETag>1</ETag><Size>1</Size></Contents>"
            items = "".join(item.format(urllib.parse.quote(key)) for key in self.server.objects)
            body = f"<ListBucketResult><EncodingType>url</EncodingType>{items}</ListBucketResult>".encode()
        else:
            body = self.server.objects.get(urllib.parse.unquote(path).removeprefix("/lake/"), b"")
        if body == b"archived":
            self.refuse(403, "InvalidObjectState")
            return
        self.send_response(200)
        self.send_header("ETag", "1")
        self.send_header("Content-Length", len(body) + body.startswith(b"cut short"))
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body)

    def do_PUT(self):
        """Take a body only with its MD5, and no newer kind of checksum."""
        digest = hashlib.md5(self.rfile.read(int(self.headers["Content-Length"]))).digest()
        if self.headers["Content-MD5"] != base64.b64encode(digest).decode() or "checksum" in str(self.headers).lower():
            self.refuse(400, "InvalidArgument")
        else:
            self.do_GET()

    def refuse(self, status, code):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(f"<Error><Code>{code}</Code></Error>".encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module", autouse=True)
def scripted():
    """It also stands for the metadata service, so that a client that looked for credentials would stay on loopback."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server, pytest.MonkeyPatch.context() as patch:
        server.url, server.asked, server.objects = f"http://127.0.0.1:{server.server_port}", [], {}
        server.refusals = []
        for name in [name for name in os.environ if name.startswith("AWS_") or name.upper().endswith("_PROXY")]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", server.url)
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        patch.setenv("LAKE_KEY", ACCESS_KEY)
        patch.setenv("LAKE_SECRET", SECRET_KEY)
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def s3(scripted, tmp_path_factory):
    if not WEED:
        pytest.skip("SeaweedFS is not installed: put `weed` on PATH, or name it in FIRECELL_TEST_WEED")
    with seaweed(tmp_path_factory.mktemp("seaweed")) as client:
        yield client


def put(s3, objects, bucket="lake"):
    for key, body in objects.items():
        s3.put_object(Bucket=bucket, Key=key, Body=body)


def prefix_of(endpoint, prefix, keys=KEYS, bucket="lake", **settings):
    return source(s3={"bucket": bucket, "prefix": prefix, "endpoint": endpoint, **keys}, refresh_s=0, **settings)


def test_a_sandbox_gets_the_objects_and_not_the_credentials(s3, tmp_path):
    put(s3, {"trips/may.csv": b"km\n3\n4\n"})
    place = f'bucket = "lake", prefix = "trips", endpoint = "{s3.meta.endpoint_url}"'
    keys = 'access_key_env = "LAKE_KEY", secret_key_env = "LAKE_SECRET"'
    (tmp_path / "firecell.toml").write_text(f'[[data]]\nname = "trips"\ns3 = {{{place}, {keys}}}')
    env = {"FIRECELL_CONFIG": "firecell.toml", "FIRECELL_DATA_DIR": str(tmp_path / "data")}
    done = firecell("run", "--backend=process", "--data=trips", "-c", SEARCH, cwd=tmp_path, env=env)
    assert (done.returncode, done.stdout.strip()) == (0, "7 False"), done.stderr
    assert not any(SECRET_KEY.encode() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert SECRET_KEY in Config(data=(prefix_of(s3.meta.endpoint_url, ""),)).secret_values()


def test_a_server_that_is_down_is_not_named_to_the_tenant(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(DataUnavailable, match=r"unavailable: S3 did not list it: EndpointConnectionError$"):
            copy_of(tmp_path, prefix_of(f"http://127.0.0.1:{deaf.getsockname()[1]}", ""))


def test_creates_that_wait_together_share_one_copy_or_one_failure(scripted, tmp_path):
    async def ask_at_once(body):
        scripted.objects, scripted.asked = {"a": body}, []
        data = DataSources([prefix_of(scripted.url, "")], tmp_path, False, list)
        outcomes = await asyncio.gather(*(data.grant(["set"], "default") for _ in range(9)), return_exceptions=True)
        await data.close()
        return set(outcomes), scripted.asked.count("/lake/a")

    for body, kind in ((b"cut short", DataUnavailable), (b".", tuple)):
        (outcome,), downloads = asyncio.run(ask_at_once(body))
        assert (type(outcome), downloads) == (kind, 1)


def test_ctrl_c_does_not_wait_for_a_silent_server(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        place = f'bucket = "lake", endpoint = "http://127.0.0.1:{silent.getsockname()[1]}"'
        (tmp_path / "firecell.toml").write_text(f'[[data]]\nname = "set"\ns3 = {{{place}}}')
        env = {**os.environ, "FIRECELL_CONFIG": "firecell.toml", "FIRECELL_DATA_DIR": str(tmp_path / "data")}
        command = [*FIRECELL, "run", "--backend=process", "--data=set", "-c", "pass"]
        with subprocess.Popen(command, cwd=tmp_path, env=env, stderr=subprocess.PIPE) as run, silent.accept()[0]:
            run.send_signal(signal.SIGINT)
            assert (run.communicate()[1], run.returncode) == (b"", 130)
        # A client that had waited would have tried again.
        silent.setblocking(False)
        with pytest.raises(BlockingIOError):
            silent.accept()


def test_hostile_keys_are_left_out(scripted, tmp_path):
    hostile = ["p/../../../../escaped", f"p/{tmp_path}/absolute", "p/./dot", "p/a//b", "p/nul\0", "p/" + "n" * 256]
    clashing = ["p/", "p/both", "p/both/inner", "p/marked/", "p/marked", "other/outside"]
    scripted.objects = dict.fromkeys([*hostile, "p/" + "d/" * 70 + "deep", *clashing], b".")
    with library(tmp_path / "home", prefix_of(scripted.url, "p")) as files:
        assert contents(files()) == {"both": "folder", "both/inner": ".", "marked": "folder"}
    assert sorted(file.name for file in tmp_path.rglob("*") if file.is_file()) == ["edition.json", "inner"]


@pytest.mark.parametrize(
    ("body", "message"),
    [(bytes(2**21), "larger than its `max_mb`"), (b"cut short", "did not give 'a'")],
    ids=["too long", "too short"],
)
def test_an_object_that_is_not_as_announced_is_refused(scripted, tmp_path, body, message):
    scripted.objects = {"a": body}
    with pytest.raises(DataUnavailable, match=message):
        copy_of(tmp_path, prefix_of(scripted.url, "", max_mb=1))
    assert list(tmp_path.glob("*/*/*")) == []


def test_an_archived_object_is_left_out_until_it_is_restored(scripted, tmp_path, caplog):
    scripted.objects = {"hot": b".", "cold": b"archived"}
    with library(tmp_path, prefix_of(scripted.url, "")) as files:
        assert contents(first := files()) == {"hot": "."}
        assert (files(), caplog.text.count("leaving out 1 entries, such as 'cold'")) == (first, 1)
        scripted.objects["cold"] = b"!"
        assert contents(files()) == {"hot": ".", "cold": "!"}


def test_a_busy_server_of_an_older_kind_takes_a_snapshot_but_is_not_waited_for_forever(scripted, tmp_path, monkeypatch):
    monkeypatch.setattr("firecell._datasources.s3._FIRST_WAIT_S", 0)
    bucket = Bucket(prefix_of(scripted.url, "").s3, tmp_path / "shared")
    (file := tmp_path / "state").write_text("saved")
    scripted.objects, scripted.asked, scripted.refusals = {}, [], [(503, "SlowDown")] * 8
    bucket.put("one", tmp_path, [file])
    assert scripted.asked == ["/lake/one/files/state"] * 9 + ["/lake/one/index.json"]
    scripted.refusals = [(503, "SlowDown")] * 9
    with pytest.raises(DataUnavailable, match="SlowDown"):
        copy_of(tmp_path / "data", prefix_of(scripted.url, ""))


# These come last, because a new SeaweedFS takes no second object for 15 seconds.
def test_the_mirror_follows_etags_and_stays_within_the_prefix(s3, tmp_path):
    put(s3, {"sales/a": b"one", "sales/x y+é/b%20": b"two", "sales/c": b"", "sales-private/d": b"canary"})
    with library(tmp_path, prefix_of(s3.meta.endpoint_url, "sales")) as files:
        first = files()
        assert contents(first) == {"a": "one", "x y+é": "folder", "x y+é/b%20": "two", "c": ""}
        assert files() == first
        unchanged = (first / "x y+é/b%20").stat().st_ino
        put(s3, {"sales/a": b"uno"})
        s3.delete_object(Bucket="lake", Key="sales/c")
        assert contents(second := files()) == {"a": "uno", "x y+é": "folder", "x y+é/b%20": "two"}
        assert (second / "x y+é/b%20").stat().st_ino == unchanged


def test_no_credentials_are_used_but_those_named(s3, scripted, tmp_path, monkeypatch):
    s3.create_bucket(Bucket="open")
    put(s3, {"a": b"public"}, "open")
    scripted.asked.clear()
    monkeypatch.setenv("AWS_DEFAULTS_MODE", "auto")
    monkeypatch.setenv("AWS_PROFILE", "absent")
    assert copy_of(tmp_path, prefix_of(s3.meta.endpoint_url, "", {}, "open")) == {"a": "public"}
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", ACCESS_KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
    with pytest.raises(DataUnavailable, match="AccessDenied"):
        copy_of(tmp_path, prefix_of(s3.meta.endpoint_url, "", {}))
    assert scripted.asked == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"keys": {**KEYS, "secret_key_env": "LAKE_KEY"}}, "would not list it: 'SignatureDoesNotMatch'"),
        ({"keys": {**KEYS, "secret_key_env": "NOT_SET"}}, "the variable NOT_SET is not set"),
        ({"bucket": "absent"}, "NoSuchBucket"),
        ({"max_mb": 1}, "larger than its `max_mb`"),
    ],
)
def test_a_refusal_names_its_cause(s3, tmp_path, settings, message):
    put(s3, {"large/file": bytes(2**20 + 1)})
    with pytest.raises(DataUnavailable, match=message):
        copy_of(tmp_path, prefix_of(s3.meta.endpoint_url, "large/", **settings))
