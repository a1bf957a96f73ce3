"""A gateway as it is deployed: with TLS, a log in JSON and metrics."""

import json
import logging
import socket
import ssl

import httpx
import pytest
import trustme
from prometheus_client.parser import text_string_to_metric_families

from firecell import GatewayUnreachable, InvalidRequest, Keys, QuotaExceeded, Sandbox
from firecell._cli.logs import LogFormatter
from firecell._cli.main import _parser
from firecell._cli.serve import _with_flags
from firecell._config import load_config
from firecell._config.gateway import LogConfig, TlsConfig
from firecell._provisioner.sandboxes import check_settings
from firecell._provisioner.settings import read_settings
from firecell._sdk.loop import background_loop
from firecell_gateway._server import server_context
from support import TOKEN, Gateway, firecell, wait_for
from support.jupyter import Client
from support.kernel import scratch_variables

CONFIG = """
[tls]
certificate = "chain.pem"
key = "key.pem"

[log]
format = "json"

[masking]
values = ["a-configured-secret"]

[quotas.tenants.counted]
sandboxes = 1
"""


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    issued.cert_chain_pems[0].write_to_path(folder / "chain.pem")
    issued.private_key_pem.write_to_path(folder / "key.pem")
    trustme.CA().cert_pem.write_to_path(folder / "other-ca.pem")
    authority.private_key_pem.write_to_path(folder / "other-key.pem")
    return folder


@pytest.fixture(scope="module")
def served(pems):
    (pems / "firecell.toml").write_text(CONFIG)
    trust = ssl.create_default_context(cafile=pems / "ca.pem")
    with Gateway(pems, "--backend=process", "--pool=0", f"--config={pems / 'firecell.toml'}", verify=trust) as gateway:
        gateway.trust, gateway.ca_file = trust, pems / "ca.pem"
        yield gateway


def jupyter_client(served, box, key):
    trust = ssl.create_default_context(cafile=served.ca_file)
    # The client reads and writes in two threads. On TLS 1.3 its handshake sometimes hangs; asyncio's client does not.
    trust.maximum_version = ssl.TLSVersion.TLSv1_2
    return Client(served, box.info().kernel_id, token=key.token, ssl=trust)


def key_for(served, tenant):
    return Keys(served.url, TOKEN, ca_file=served.ca_file).create(tenant)


def log_of(served):
    lines = served.log.read_text().split("\n")[:-1]
    return [json.loads(line) for line in lines if not line.startswith(("backend: ", "listening on "))]


def logged(served, **fields):
    return wait_for(lambda: [line for line in log_of(served) if fields.items() <= line.items()])


def samples(served, name, **labels):
    families = text_string_to_metric_families(served.http.get("/metrics").text)
    named = [one for family in families for one in family.samples if one.name == f"firecell_{name}"]
    return [one.value for one in named if labels.items() <= one.labels.items()]


def test_only_the_right_authority_is_trusted(served, pems):
    assert served.url.startswith("https://")
    for ca_file in (None, pems / "other-ca.pem"):
        with pytest.raises(GatewayUnreachable, match=r"CERTIFICATE_VERIFY_FAILED.*FIRECELL_CA_FILE"):
            Sandbox(served.url, TOKEN, ca_file=ca_file)
    with pytest.raises(httpx.TransportError):
        httpx.get(f"http://127.0.0.1:{served.port}/healthz", trust_env=False)
    for name in ("key.pem", "absent.pem"):
        with pytest.raises(InvalidRequest, match=f"CA file .*{name}"):
            Sandbox(served.url, TOKEN, ca_file=pems / name)


def test_the_command_line_and_a_kernelspec_trust_a_private_authority(served, pems, tmp_path):
    env = {**scratch_variables(tmp_path), "FIRECELL_URL": served.url, "FIRECELL_TOKEN": TOKEN}
    ran = firecell("run", "-c", "print(6 * 7)", cwd=tmp_path, env={**env, "FIRECELL_CA_FILE": str(served.ca_file)})
    assert ran.stdout == "42\n", ran.stderr
    installed = firecell("kernel", "install", "--ca-file=ca.pem", cwd=pems, env=env)
    assert installed.returncode == 0, installed.stderr
    # From another folder, as when a notebook starts it.
    assert (
        background_loop().wait(check_settings(read_settings(tmp_path / "jupyter/kernels/firecell"), TOKEN)) == "process"
    )


@pytest.mark.parametrize(
    ("certificate", "key", "words"),
    [
        ("absent.pem", "key.pem", "`tls.certificate`: cannot read"),
        ("chain.pem", "other-key.pem", "`tls.key`.* is not the key of"),
        ("chain.pem", None, "private key in PEM"),
        ("key.pem", "key.pem", "certificate in PEM"),
    ],
)
def test_a_wrong_certificate_is_explained(pems, certificate, key, words):
    with pytest.raises(InvalidRequest, match=words):
        server_context(TlsConfig(certificate=pems / certificate, key=key and pems / key))


def test_flags_override_the_file(served, pems):
    def with_flags(*flags):
        return _with_flags(load_config(pems / "firecell.toml"), _parser().parse_args(["serve", *flags]))

    assert with_flags("--no-tls").tls is None
    assert with_flags(f"--tls-certificate={pems / 'both.pem'}").tls == TlsConfig(certificate=pems / "both.pem")
    assert with_flags("--log-level=debug").log == LogConfig(format="json", level="debug")
    with pytest.raises(InvalidRequest, match="needs --tls-certificate"):
        with_flags("--tls-key=key.pem")


def test_a_request_id_joins_the_reply_and_the_log(served):
    key = key_for(served, "traced")
    headers = {"Authorization": f"Bearer {key.token}", "X-Request-Id": "job-17"}
    created = served.http.post("/v1/sandboxes", headers=headers)
    assert created.headers["X-Request-Id"] == "job-17"
    (line,) = logged(served, request_id="job-17", message="request")
    assert [line[name] for name in ("tenant", "key", "route", "status")] == ["traced", key.id, "/v1/sandboxes", 201]
    assert logged(served, request_id="job-17", sandbox=created.json()["id"])[0]["message"].endswith("started")
    served.http.delete(created.headers["Location"])
    for given in ('a" b', "x" * 129, ""):
        refused = served.http.get("/api/kernels/none/channels", headers={"X-Request-Id": given, "Authorization": ""})
        assert refused.headers["X-Request-Id"] != given
        assert logged(served, request_id=refused.headers["X-Request-Id"])[0]["problem"] == "unauthorized"


def test_nothing_of_a_users_is_in_the_log_or_the_metrics(served):
    key, mark = key_for(served, "private"), "canary"
    options = {"env": {mark: mark}, "metadata": {mark: mark}, "ca_file": served.ca_file}
    with Sandbox(served.url, key.token, **options) as box:
        box.files.write(f"{mark}.txt", mark)
        box.run(f"import socket; {mark} = socket.socket(); print({mark!r}); raise ValueError({mark!r})")
        with jupyter_client(served, box, key) as jupyter:
            jupyter.run(f"{mark!r}")
        for path in (f"/{mark}", f"/v1/sandboxes/{mark}", f"/v1/sandboxes/{box.id}/files/{mark}?{mark}={mark}"):
            assert served.http.get(path).status_code == (400 if "?" in path else 404)
        assert served.http.request(mark.upper(), "/v1/sandboxes").status_code == 405
        served.http.get(f"/api/kernels/{mark}/channels?token={key.token}")
        for secret in (key.token, "a-configured-secret"):
            served.http.get("/v1/sandboxes", headers={"X-Request-Id": secret})
    plain = socket.create_connection(("127.0.0.1", served.port), timeout=30)
    with served.trust.wrap_socket(plain, server_hostname="127.0.0.1") as malformed:
        malformed.sendall(f"GET / HTTP/1.1\r\nHost: {mark} {mark}\r\n\r\n".encode())
        assert b" 400 " in malformed.recv(100)
    assert logged(served, logger="tornado.general", level="info")
    everything = (served.log.read_text() + served.http.get("/metrics").text).lower()
    secrets = (mark, key.token.partition("_")[2], TOKEN, "a-configured-secret")
    assert [one for one in secrets if one in everything] == []


def test_metrics_count_what_a_tenant_does_and_holds(served):
    key, tenant = key_for(served, "counted"), {"tenant": "counted"}
    with Sandbox(served.url, key.token, limits={"memory_mb": 512}, ca_file=served.ca_file) as box:
        box.run("sum(range(10**6))")
        box.run("1 / 0")
        with pytest.raises(QuotaExceeded):
            box.fork()
        with jupyter_client(served, box, key) as jupyter:
            jupyter.run("1")
            assert samples(served, "jupyter_connections") == [1]
        wait_for(lambda: samples(served, "executions_total", **tenant, kind="cell", status="ok") == [2])
        box.pause()
        assert samples(served, "executions_total", **tenant, status="error") == [1]
        assert samples(served, "execution_cpu_seconds_total", **tenant)[0] > 0
        assert samples(served, "sandboxes", **tenant, state="paused") == [1]
        assert samples(served, "quota_used", **tenant)[:3] == [1, 512, 1]
        assert samples(served, "quota_limit", **tenant) == [1]
        assert samples(served, "tenant_requests_total", **tenant, outcome="quota-exceeded") == [1]
        assert samples(served, "http_requests_total", route="/v1/sandboxes/{id}/fork", status="429") == [1]
    assert samples(served, "sandbox_events_total", **tenant, event="ended") == [1]
    assert samples(served, "quota_used", **tenant) == [0] * 5
    for token, status in [(key.token, 403), ("wrong", 401)]:
        assert served.http.get("/metrics", headers={"Authorization": f"Bearer {token}"}).status_code == status


@pytest.mark.parametrize("format", ["text", "json"])
@pytest.mark.parametrize("level", ["info", "debug"])
def test_what_may_quote_a_user_is_written_only_for_debugging_and_forges_no_line(format, level):
    quoted = "canary\n2026-01-01 ERROR forged \x1b[2J"
    try:
        raise KeyError(quoted) from ValueError(quoted)
    except KeyError as error:
        failure = (KeyError, error, error.__traceback__)
    records = [
        {"name": "firecell", "msg": "failed", "exc_info": failure},
        {"name": "firecell", "msg": "ended", "fields": {"detail": quoted}},
        {"name": "tornado.general", "msg": "Malformed message: %s", "args": (quoted,)},
        {"name": "asyncio", "msg": f"Exception in callback put({quoted})"},
    ]
    formatter = LogFormatter(LogConfig(format=format, level=level), str)
    for record in records:
        text = formatter.format(logging.makeLogRecord({"levelname": "ERROR", **record}))
        assert ("canary" in text) == (level == "debug")
        assert "\n2026" not in text
        assert "\x1b" not in text
        assert ("KeyError" in text) == ("exc_info" in record)
