"""The HTTP interface, as a client without the SDK sees it."""

import io
import json
import re
import socket
import tarfile
import time
import urllib.error
import urllib.request
import uuid
from unittest.mock import ANY
from urllib.parse import quote

import httpx
import jsonschema
import pytest
from openapi_spec_validator import validate

from support import TOKEN, Gateway, firecell, wait_for

NDJSON = {"Accept": "application/x-ndjson"}


@pytest.fixture
def path(gateway):
    created = gateway.http.post("/v1/sandboxes")
    assert created.status_code == 201
    yield created.headers["Location"]
    gateway.http.delete(created.headers["Location"])


def assert_problem(response, status, words):
    assert (response.status_code, response.headers["Content-Type"]) == (status, "application/problem+json")
    assert response.json()["status"] == status
    assert words in response.json()["detail"]


def raw_request(gateway, head):
    connection = socket.create_connection(("127.0.0.1", gateway.port), timeout=8)
    connection.sendall(f"{head}\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\n\r\n".encode())
    return connection


def test_a_sandbox_from_creation_to_deletion(gateway, backend):
    created = gateway.http.post("/v1/sandboxes", json={"metadata": {"task": "7"}, "network": {"allow": []}}).json()
    path = f"/v1/sandboxes/{created['id']}"
    assert (created["state"], created["backend"], created["metadata"]) == ("running", backend, {"task": "7"})
    assert uuid.UUID(created["kernel_id"])
    assert created["expires_at"] > created["created_at"]
    fetched = gateway.http.get(path).json()
    assert fetched["expires_at"] > created["expires_at"]
    assert fetched == {**created, "expires_at": ANY}
    assert {**created, "expires_at": ANY} in gateway.http.get("/v1/sandboxes").json()
    assert gateway.http.delete(path).status_code == 204
    assert_problem(gateway.http.get(path), 404, "destroyed")


def test_replies_follow_the_openapi_document(gateway, path):
    document = gateway.http.get("/openapi.json").json()
    validate(document)
    code = "import pandas as pd; f = pd.DataFrame({'a': [1.5, None]}); f.to_csv('f.csv'); display(f); f.plot(); 1 / 0"
    response = gateway.http.post(f"{path}/executions", json={"code": code})
    execution = json.loads(response.text, parse_constant=pytest.fail)
    assert (response.status_code, execution["status"]) == (200, "error")
    assert [result["kind"] for result in execution["results"]] == ["table", "chart"]
    assert execution["results"][0]["table"]["columns"] == [{"name": "a", "type": "float"}]
    for name, value in [("Execution", execution), ("SandboxInfo", gateway.http.get(path).json())]:
        jsonschema.validate(value, {"$ref": f"#/components/schemas/{name}", "components": document["components"]})


@pytest.mark.parametrize("authorization", [None, "Bearer", "Bearer wrong", f"Basic {TOKEN}", b"Bearer \xff"])
def test_every_route_but_healthz_needs_the_token(gateway, authorization):
    headers = {"Authorization": authorization} if authorization else {}
    with httpx.Client(base_url=gateway.url, headers=headers, trust_env=False) as stranger:
        assert stranger.get("/healthz").json()["status"] == "ok"
        for route, operations in gateway.http.get("/openapi.json").json()["paths"].items():
            for method in operations.keys() - {"head"} if route != "/healthz" else []:
                assert_problem(stranger.request(method, route, content=b"{}"), 401, "token")
            if "head" in operations:
                assert stranger.head(route).status_code == 401


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        ("", {"ttl": -1}, "ttl"),
        ("", {"ttl": "soon"}, "ttl"),
        ("", {"limits": {"memory_mb": 1}}, "limits.memory_mb"),
        ("", {"limits": {"memory": 512}}, "memory"),
        ("", {"env": {"A=B": "x"}}, "env"),
        ("", {"env": {"A": "x\0"}}, "env"),
        ("", {"image": "other"}, "image"),
        ("", {"network": {"allow": ["http://example.invalid/"]}}, "network"),
        ("/executions", {}, "code"),
        ("/executions", {"code": 1}, "code"),
        ("/executions", {"code": "x" * 1_000_001}, "code"),
        ("/executions", {"code": "1", "timeout": 0}, "timeout"),
        ("/executions", {"code": "1", "timeuot": 5}, "timeuot"),
        ("/executions", {"code": "1", "atomic": "yes"}, "atomic"),
        ("/executions", {"code": "1", "language": "cobol"}, "language"),
    ],
)
def test_a_bad_request_names_the_field(gateway, path, route, body, field):
    assert_problem(gateway.http.post(path + route if route else "/v1/sandboxes", json=body), 400, field)


@pytest.mark.parametrize(
    "body", [b"{", b"[]", b'{"code": "\xff"}', b'{"code": NaN}', b"[" * 100_000, b'{"code": "\\ud800"}']
)
def test_a_body_that_is_not_a_json_object_is_refused(gateway, path, body):
    assert_problem(gateway.http.post(f"{path}/executions", content=body), 400, "")


def test_wrong_routes_methods_and_paths_are_problems_too(gateway, path):
    assert_problem(gateway.http.get("/v1/nothing"), 404, "route")
    assert_problem(gateway.http.put("/v1/sandboxes"), 405, "POST")
    assert_problem(gateway.http.request("TRACE", "/v1/sandboxes"), 405, "method")
    assert_problem(gateway.http.post("/v1/sandboxes/unknown/executions", json={"code": "1"}), 404, "unknown")
    assert_problem(gateway.http.get(f"{path}/files/%2E%2E%2Fx"), 400, "..")
    assert_problem(gateway.http.get(f"{path}/files/%FF"), 404, "path")
    assert_problem(gateway.http.put(f"{path}/files/x", files={"file": b"x"}), 400, "multipart")
    assert gateway.http.head(f"{path}/files/x").status_code == 405


@pytest.mark.parametrize("expect", ["", "\r\nExpect: 100-continue"])
@pytest.mark.parametrize("target", ["POST {}/executions", "PUT {}/files/big"])
def test_an_oversized_request_is_refused_on_its_headers(gateway, path, target, expect):
    with raw_request(gateway, f"{target.format(path)} HTTP/1.1\r\nContent-Length: {2**40}{expect}") as connection:
        assert connection.recv(1000).startswith(b"HTTP/1.1 413")


def test_an_oversized_request_is_refused_however_it_is_sent(gateway, path):
    before = gateway.resident_bytes()
    assert_problem(gateway.http.post(f"{path}/executions", content=(bytes(2**20) for _ in range(200))), 413, "bytes")
    request = urllib.request.Request(f"{gateway.url}{path}/executions", bytes(50_000_000), gateway.http.headers)
    with pytest.raises(urllib.error.HTTPError, match="413") as refused:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    refused.value.close()
    assert gateway.resident_bytes() - before < 40_000_000


def test_a_download_cannot_pass_for_a_page(gateway, path):
    gateway.http.put(f"{path}/files/page.html", content=b"<script>alert(1)</script>")
    headers = gateway.http.get(f"{path}/files/page.html").headers
    assert (headers["Content-Type"], headers["X-Content-Type-Options"]) == ("application/octet-stream", "nosniff")


def test_a_name_that_is_not_utf8_is_reached_by_its_bytes_and_by_its_spelling(gateway, path):
    assert gateway.http.put(f"{path}/files/caf%E9", content=b"x").status_code == 204
    (entry,) = gateway.http.get(f"{path}/folders").json()["entries"]
    assert entry["path"] == "caf\ufffd%E9"
    assert gateway.http.get(f"{path}/files/{quote(entry['path'])}").content == b"x"
    assert_problem(gateway.http.get(f"{path}/folders/?recursive=maybe"), 400, "recursive")
    assert_problem(gateway.http.get(f"{path}/folders/?recursve=true"), 400, "recursve")


def archive_of(members, mode="w"):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode=mode) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, bytes):
                member.size = len(content)
            else:
                member.type, member.linkname = (tarfile.SYMTYPE, content) if content else (tarfile.DIRTYPE, "")
            archive.addfile(member, io.BytesIO(content) if member.size else None)
    return packed.getvalue()


@pytest.mark.on_gvisor
@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_folder_goes_in_and_comes_out_as_an_archive(gateway, path, mode):
    members = {"a": None, "a/caf\udce9": bytes(range(256)) * 3000, "a/" + "long" * 60: b"", "empty": None}
    assert gateway.http.put(f"{path}/archives/in", content=archive_of(members, mode)).status_code == 204
    code = "import os; os.symlink('/etc/passwd', 'in/link')"
    assert gateway.http.post(f"{path}/executions", json={"code": code}).json()["files"] == []
    response = gateway.http.get(f"{path}/archives/in")
    with tarfile.open(fileobj=io.BytesIO(response.content)) as archive:
        assert {one.name: archive.extractfile(one).read() if one.isreg() else None for one in archive} == members
    assert response.headers["Entries-Left-Out"] == "1"


@pytest.mark.parametrize(
    ("archive", "cause"),
    [
        (archive_of({"fine": b"x", "../up": b"x"}), "outside"),
        (archive_of({"fine": b"x", "/tmp/absolute": b"x"}), "outside"),
        (archive_of({"fine": b"x", "link": "/tmp"}), "regular"),
        (archive_of({"fine": b"x", "lost": b"x"})[:1024], "cut short"),
        (archive_of({"fine": b"x", "half": bytes(9000)})[:5000], "end of data"),
        (archive_of({"fine": b"x"}, "w:gz")[:-4], "ended"),
        (b"PK\x03\x04" * 500, "not a tar"),
        (b"", "not a tar"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_archive_changes_nothing(gateway, path, archive, cause):
    assert_problem(gateway.http.put(f"{path}/archives/", content=archive), 400, cause)
    assert gateway.http.get(f"{path}/folders/").json() == {"entries": [], "next": None}


# gVisor does not bound the number of files.
@pytest.mark.parametrize(
    ("count", "size"), [(1, 5_000_000), (1100, 1), pytest.param(5000, 0, marks=pytest.mark.process_only)]
)
def test_an_archive_that_would_not_fit_changes_nothing(gateway, count, size):
    with gateway.sandbox(limits={"disk_mb": 4}) as box:
        archive = archive_of({"fine": b"x"} | {f"more{n}": bytes(size) for n in range(count)}, "w:gz")
        assert_problem(gateway.http.put(f"/v1/sandboxes/{box.id}/archives/", content=archive), 507, "4 MiB")
        assert box.files.list() == []


def test_a_slow_reader_gets_every_line(gateway, path):
    code = "for n in range(20_000): print(n, flush=True)\nprint('END')"
    with gateway.http.stream("POST", f"{path}/executions", json={"code": code}, headers=NDJSON) as response:
        time.sleep(3)
        *events, end = map(json.loads, response.iter_lines())
    expected = "".join(f"{n}\n" for n in range(20_000)) + "END\n"
    assert "".join(event["text"] for event in events) == end["execution"]["stdout"] == expected


def test_a_flood_that_nobody_reads_is_cut_and_the_gateway_stays_flat(gateway, path):
    before = gateway.resident_bytes()
    body = {"code": "while True: print('x' * 100_000, flush=True)", "timeout": 3}
    with gateway.http.stream("POST", f"{path}/executions", json=body, headers=NDJSON) as response:
        assert gateway.http.post(f"{path}/executions", json={"code": "1"}).json()["status"] == "ok"
        assert gateway.resident_bytes() - before < 60_000_000
        *_, notice, end = map(json.loads, response.iter_lines())
    assert "live output cut" in notice["text"]
    assert (end["execution"]["status"], end["execution"]["truncated"]) == ("timeout", True)


@pytest.mark.parametrize("accept", ["application/json", "application/x-ndjson"])
def test_the_timeout_holds_with_the_client_gone(gateway, path, accept):
    body = json.dumps({"code": "x = 1; open('started', 'w').close()\nwhile True: pass", "timeout": 1})
    head = f"POST {path}/executions HTTP/1.1\r\nAccept: {accept}\r\nContent-Length: {len(body)}"
    with raw_request(gateway, head) as connection:
        connection.sendall(body.encode())
        wait_for(lambda: gateway.http.get(f"{path}/files/started").is_success)
    assert gateway.http.post(f"{path}/executions", json={"code": "x"}).json()["results"][0]["text"] == "1"


def test_the_pool_serves_each_sandbox_once_and_refills(gateway):
    for n in range(3):
        wait_for(lambda: gateway.http.get("/healthz").json()["pool"] == 1)
        waiting = {path.name.partition("-")[0] for path in gateway.data_dir.rglob("sb*")}
        with gateway.sandbox(env={"N": str(n)}) as box:
            assert box.id in waiting
            run = box.run("import os; print(os.environ['N'], os.listdir()); open('used', 'w').close()")
            assert (run.stdout, run.execution_count) == (f"{n} []\n", 1)


def test_without_a_token_one_is_generated_and_only_loopback_is_bound(tmp_path):
    with Gateway(tmp_path, "--pool=0", token="") as gateway:
        token = re.search(r"token: (\w{32,})", gateway.log.read_text())[1]
        assert gateway.url.startswith("http://127.0.0.1:")
        assert gateway.http.get("/v1/sandboxes", headers={"Authorization": "Bearer"}).status_code == 401
        assert gateway.http.get("/v1/sandboxes", headers={"Authorization": f"Bearer {token}"}).json() == []


def test_a_port_in_use_is_named(gateway, tmp_path):
    done = firecell("serve", "--port", gateway.port, "--data-dir", tmp_path, cwd=tmp_path)
    assert (done.returncode, f"port {gateway.port}" in done.stderr) == (3, True)
