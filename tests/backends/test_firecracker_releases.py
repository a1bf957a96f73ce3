"""Firecracker's releases, the snapshots that need them, and its last output, as far as they go without KVM."""

import asyncio
import datetime
import hashlib
import http.server
import io
import json
import os
import tarfile
import threading

import pytest

from firecell import BackendUnavailable, SandboxFailed
from firecell._backends import host
from firecell._backends.firecracker import release, saving
from firecell._backends.firecracker.console import Console
from firecell._backends.firecracker.release import PROGRAMS, SETTING, VERSION, Release, Releases, Version
from support.firecrackers import script_of, write_scripts

CPU = {"vendor_id": "Ours", "microcode": "1", "flags": "fpu sse invpcid invpcid_single rtm"}
# As the first release of format 1 wrote it.
SAVED = {"format": 1, "firecracker": "1.12.1", "cpu": CPU}


@pytest.fixture
def releases(tmp_path, monkeypatch):
    monkeypatch.delenv(SETTING, raising=False)
    return Releases(tmp_path)


@pytest.fixture
def served_release(monkeypatch):
    """The bytes of an archive laid out as the official one, served on loopback in its place."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name in PROGRAMS:
            entry = tarfile.TarInfo(f"release-v{VERSION}-x86_64/{name}-v{VERSION}-x86_64")
            entry.size = len(script_of(VERSION))
            archive.addfile(entry, io.BytesIO(script_of(VERSION)))

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            statuses = {f"/v{VERSION}/firecracker-v{VERSION}-x86_64.tgz": 302, "/file": 200}
            self.send_response(statuses.get(self.path, 404))
            self.send_header("Location", "/file")
            self.end_headers()
            self.wfile.write(packed.getvalue())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setattr(release, "DOWNLOADS", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield packed.getvalue()
        server.shutdown()


def test_a_download_needs_the_right_checksum_and_replaces_no_release_by_itself(releases, served_release, monkeypatch):
    write_scripts(releases.folder / "1.12.1", "1.12.1")
    with pytest.raises(BackendUnavailable, match="SHA-256"):
        releases.download()
    assert releases.official() is None
    monkeypatch.setattr(release, "SHA256", hashlib.sha256(served_release).hexdigest())
    new = releases.download()
    assert (new, new.firecracker.read_bytes()) == (releases.official(), script_of(VERSION))
    assert str(releases.in_use().version) == "1.12.1"
    assert releases.alternative_to(new) == "Firecracker 1.12.1 stays in use."
    releases.make_current(new)
    assert releases.in_use() == new
    assert "v1.12.1-x86_64.tgz" in releases.alternative_to(new)


def test_a_failed_download_names_the_other_way(releases, served_release, monkeypatch):
    earlier = write_scripts(releases.folder / "1.12.1", "1.12.1")
    monkeypatch.setattr(release, "DOWNLOADS", release.DOWNLOADS + "/gone")
    with pytest.raises(BackendUnavailable, match=rf"(?s)404.*{SETTING}.*{earlier}"):
        releases.download()


@pytest.mark.parametrize(
    ("versions", "message"),
    [(["1.11.0"], "too old"), (["1.16.0"], "vsock"), (["1.16.1"], "resumed"), (["1.15.1", "1.12.1"], "same release")],
)
def test_an_unfit_release_is_refused(releases, tmp_path, monkeypatch, versions, message):
    monkeypatch.setenv(SETTING, str(tmp_path / "own"))
    with pytest.raises(BackendUnavailable, match="does not hold both"):
        releases.in_use()
    write_scripts(tmp_path / "own", *versions)
    with pytest.raises(BackendUnavailable, match=message):
        releases.in_use()


def test_a_release_gets_a_warning_once_its_support_has_ended(tmp_path, monkeypatch):
    def warning(*version):
        return Release(Version(*version), tmp_path, tmp_path).warning()

    monkeypatch.setitem(release._LAST_DAY_OF_SUPPORT, VERSION[:2], datetime.date.max)
    assert (warning(*VERSION), warning(VERSION.major, VERSION.minor + 1, 0)) == (None, None)
    assert f"to get {VERSION}" in warning(1, 16, 2)
    monkeypatch.setitem(release._LAST_DAY_OF_SUPPORT, VERSION[:2], datetime.date(2020, 1, 1))
    assert "Upgrade firecell" in warning(*VERSION)


def test_a_snapshot_gets_the_release_that_saved_it_and_never_brings_a_jailer(releases, tmp_path, monkeypatch):
    def chosen(version):
        (snapshot / "machine.json").write_text(json.dumps(SAVED | {"firecracker": version}))
        return saving.release_to_restore(snapshot, releases, new)

    (snapshot := tmp_path / "snapshot").mkdir()
    downloaded = write_scripts(releases.folder / "1.12.1", "1.12.1")
    # The operator replaces the programs in one folder, as they must when theirs is refused.
    monkeypatch.setenv(SETTING, str(write_scripts(tmp_path / "own", "1.16.1")))
    with pytest.raises(BackendUnavailable, match="refused"):
        releases.in_use()
    write_scripts(tmp_path / "own", "1.18.0")
    new = releases.in_use()

    assert (chosen("1.18.0"), chosen("1.12.1").jailer) == (new, downloaded / "jailer")
    assert chosen("1.16.1").firecracker.read_bytes() == script_of("1.16.1")
    with pytest.raises(SandboxFailed, match=f"needs Firecracker 1.15.1.* in {releases.folder}/1.15.1"):
        chosen("1.15.1")
    with pytest.raises(SandboxFailed, match="damaged"):
        chosen("../own")
    shared = write_scripts(snapshot / "shared", "1.15.1")
    assert chosen("1.15.1") == (Version(1, 15, 1), shared / "firecracker", new.jailer)
    assert chosen("1.12.1") == (Version(1, 12, 1), shared / "firecracker", downloaded / "jailer")
    write_scripts(shared, "1.18.0")
    assert chosen("1.18.0") == new


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 9}, "needs a later firecell"),
        ({"cpu": None}, "damaged"),
        ({"cpu": {"vendor_id": "Other", "model name": "Other 9"}}, "another kind of CPU: Other 9"),
        ({"cpu": {"vendor_id": "Ours", "flags": "fpu avx512f pti sha_ni"}}, "lacks: avx512f, sha_ni$"),
    ],
)
def test_a_saved_microvm_needs_its_instruction_sets_and_none_of_linuxs_flags(tmp_path, monkeypatch, change, message):
    monkeypatch.setattr(host, "cpu", lambda: {"vendor_id": "Ours", "microcode": "2", "flags": "fpu sse invpcid"})
    (tmp_path / "machine.json").write_text(json.dumps(SAVED))
    files = sorted(str(file.relative_to(tmp_path)) for file in saving.files_to_restore(tmp_path).values())
    assert files == ["memory", "shared/code.tar", "shared/root.ext4", "state"]
    (tmp_path / "machine.json").write_text(json.dumps(SAVED | change))
    with pytest.raises(SandboxFailed, match=message):
        saving.files_to_restore(tmp_path)


def test_the_last_words_are_short_and_plain_and_outlast_a_flood(tmp_path):
    async def scenario():
        console = Console(tmp_path / "console")
        os.set_blocking(writer := os.open(tmp_path / "console", os.O_WRONLY), True)
        os.write(writer, b"2027-01-04T11:38:02.1 [spare-1f:main] Received signal 13, code 0.\n")
        assert "killed on the host" in console.why_ended()
        await asyncio.to_thread(os.write, writer, b"\x1b[2J\xff\xe2\x80\xaeflood" * 10_000)
        cause, _, words = console.why_ended().partition(": ")
        assert (cause, len(words), words.isprintable()) == ("its microVM ended", 1000, True)
        assert len(console.text()) < 20_000
        panic = b"\n" + b"[  2.5] early\r\n" * 8 + b"[  3.1] Kernel panic - not syncing: Out of memory\r\n"
        os.write(writer, panic + b"[  3.2]  dump_stack+0x64/0x80\r\n" * 50)
        cause, _, words = console.why_ended().partition(": ")
        assert cause == "its microVM's kernel ran out of memory"
        assert words == "early | " * 7 + "Kernel panic - not syncing: Out of memory"
        os.close(writer)
        console.close()

    asyncio.run(scenario())
