"""A large body that is refused early gets the refusal's own words, and is not sent to its end."""

import io
import socket
import subprocess
import time

import e2b
import pytest
import trustme

from firecell import DiskFull, RequestTooLarge, Sandbox, SandboxNotFound, Unauthorized
from support import TOKEN, Gateway
from support.e2b import pointed_at

PIECE = bytes(2**20)
LIMITS = {"disk_mb": 8}


class Zeros(io.RawIOBase):
    """5 GiB of unknown length."""

    given = 0

    def readable(self):
        return True

    def readinto(self, buffer):
        self.given += (size := min(len(buffer), 5 * 2**30 - self.given))
        return size


def assert_stops(box, error, message):
    with pytest.raises(error, match=message):
        box.files.write("big", zeros := Zeros())
    assert zeros.given < 500 * 2**20


def test_the_sdk_stops_at_each_kind_of_refusal(gateway):
    with gateway.sandbox(limits=LIMITS) as box:
        assert_stops(box, RequestTooLarge, "larger than the sandbox's disk, whose limit is 8 MiB")
        box.files.write("most", PIECE * 7)
        assert box.files.read("most") == PIECE * 7
        assert_stops(box, (DiskFull, RequestTooLarge), "whose limit is 8 MiB")
        token = gateway.http.post(f"/v1/sandboxes/{box.id}/tokens").json()
        holder = Sandbox.connect(box.id, gateway.url, token["token"])
        gateway.http.delete(f"/v1/sandboxes/{box.id}/tokens/{token['id']}")
        assert_stops(holder, Unauthorized, "token")
        other = Sandbox.connect(box.id, gateway.url, TOKEN)
    assert_stops(other, SandboxNotFound, "has ended")


@pytest.mark.process_only
def test_it_stops_over_tls_too(backend, tmp_path):
    (authority := trustme.CA()).cert_pem.write_to_path(ca_file := tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own.pem")
    (config := tmp_path / "firecell.toml").write_text("[tls]\ncertificate = 'own.pem'\nkey = 'own.pem'")
    with (
        Gateway(tmp_path, f"--backend={backend}", "--pool=0", f"--config={config}") as gateway,
        gateway.sandbox(limits=LIMITS, ca_file=ca_file) as box,
    ):
        assert_stops(box, RequestTooLarge, "8 MiB")
        box.files.write("fits", io.BytesIO(PIECE * 5))
        assert box.files.read("fits") == PIECE * 5


@pytest.mark.parametrize("route", ["files/big", "archives"])
@pytest.mark.parametrize("source", ["big", "-"])
def test_curl_is_told(gateway, tmp_path, route, source):
    with (tmp_path / "big").open("wb+") as big, gateway.sandbox(limits=LIMITS) as box:
        big.truncate(5 * 2**30)
        command = ["curl", "-sS", "--noproxy", "*", "--oauth2-bearer", TOKEN, "-T", source]
        url = f"{gateway.url}/v1/sandboxes/{box.id}/{route}"
        said = subprocess.run([*command, url], stdin=big, cwd=tmp_path, capture_output=True, text=True, timeout=60)
        assert "whose limit is 8 MiB" in said.stdout, said


def test_e2bs_sdk_is_told(gateway):
    with gateway.sandbox(limits=LIMITS) as box, pointed_at(gateway):
        with pytest.raises(e2b.NotEnoughSpaceException, match="whose limit is 8 MiB"):
            e2b.Sandbox.connect(box.id).files.write("big", zeros := Zeros())
        assert zeros.given < 500 * 2**20


@pytest.mark.process_only
def test_a_slow_client_that_reads_only_after_sending_all_is_told(gateway):
    with socket.create_connection(("127.0.0.1", gateway.port)) as connection:
        connection.sendall(b"PUT /v1/sandboxes/none/files/a HTTP/1.1\r\nHost: a\r\nContent-Length: 24\r\n\r\n")
        for _ in range(24):
            time.sleep(0.5)
            connection.sendall(b"x")
        assert connection.recv(1000).startswith(b"HTTP/1.1 401")
