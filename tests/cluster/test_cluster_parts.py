"""The parts of a cluster that need no Ray, and one machine's freedom from it."""

import json
import os
import subprocess
import sys

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from firecell import SnapshotUnusable
from firecell._cluster.bucket import Bucket, _parts
from firecell._cluster.forwarding import PageMeta
from firecell._config.data import S3Prefix
from firecell_gateway._cluster.merging import merge_lists, merge_pages
from firecell_gateway._cluster.subjects import subject_of
from support import Gateway, firecell, stdout_of
from support.data import ACCESS_KEY, SECRET_KEY, WEED, free_ports, seaweed
from support.eval import on

ONE, OTHER = "sb" + "1" * 20, "sb" + "2" * 20
KERNEL = "0a1b2c3d-0000-4000-8000-000000000000"
TOKEN_ID, LINK_ID = "fct" + "3" * 16, "fcl" + "4" * 16


def test_one_machine_imports_nothing_of_the_clusters(tmp_path):
    with Gateway(tmp_path, "--backend=process", "--pool=0", env={"PYTHONPROFILEIMPORTTIME": "1"}) as gateway:
        with gateway.sandbox() as box:
            box.pause()
            assert (stdout_of(box, "print(1)"), box.info().node) == ("1", None)
        assert gateway.http.get("/v1/nodes").status_code == 404
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in gateway.log.read_text().splitlines()}
    assert "tornado" in imported
    assert not imported & {"ray", "psycopg", "botocore"}


@pytest.mark.parametrize(
    ("address", "configuration", "code", "said"),
    [
        ("local", "", 2, "takes the HOST:PORT"),
        ("ray://127.0.0.1:10001", "", 2, "takes the HOST:PORT"),
        ("127.0.0.1:{port}", "", 3, "no Ray cluster answers at 127.0.0.1"),
        ("127.0.0.1:{port}", '[cluster]\ndatabase = "postgresql:///firecell"', 2, "both `database` and `s3`"),
    ],
)
def test_a_cluster_that_cannot_be_joined_is_refused(tmp_path, address, configuration, code, said):
    (tmp_path / "firecell.toml").write_text(configuration)
    address = address.format(port=free_ports(1)[0])
    done = firecell("serve", "--cluster", address, "--config=firecell.toml", "--data-dir=data", cwd=tmp_path)
    assert (done.returncode, said in done.stderr) == (code, True), done.stderr


@pytest.mark.parametrize(
    ("path", "headers", "subject"),
    [
        (f"/v1/sandboxes/{ONE}/files/{OTHER}", {}, ONE),
        (f"/v1/sandboxes/%73{ONE[1:]}", {}, ONE),
        (f"/v2/sandboxes/{ONE}/connect", {}, ONE),
        (f"/api/kernels/{KERNEL}/channels", {}, KERNEL),
        (f"/contexts/{KERNEL}/restart", {"e2b-sandbox-id": ONE}, ONE),
        (f"/v1/sandboxes/{OTHER}", {"host": f"8000-{ONE}.example.com"}, ONE),
        (f"/preview/{LINK_ID}_abc/{OTHER}", {}, LINK_ID),
        (f"/v1/sandboxes/{OTHER}", {"authorization": f"Bearer {TOKEN_ID}_abc"}, TOKEN_ID),
        (f"/sandboxes/{OTHER}", {"x-api-key": f"{TOKEN_ID}_abc"}, TOKEN_ID),
        (f"/api/kernels/{KERNEL}/channels?session_id=1&token={TOKEN_ID}_abc", {}, TOKEN_ID),
        (f"/v1/sandboxes/{ONE}/ports/80/?token={TOKEN_ID}_abc", {"authorization": "Bearer the-operators"}, ONE),
        ("/v1/sandboxes", {"authorization": f"Bearer fck{'5' * 16}_abc"}, None),
        (f"/v1/sandboxes/{ONE}0", {}, None),
    ],
)
def test_a_request_names_its_subject(path, headers, subject):
    path, _, query = path.partition("?")
    assert subject_of(path, query, headers) == subject


@given(st.lists(st.integers(0, 2), max_size=30), st.integers(1, 5), st.booleans())
def test_merged_pages_list_everything_once_and_in_order(nodes_of, limit, is_descending):
    places = [f"{number:03}" for number in range(len(nodes_of))]

    def page_of(node, after):
        own = sorted((one for one, owner in zip(places, nodes_of, strict=True) if owner == node), reverse=is_descending)
        left = [one for one in own if not after or (one < after if is_descending else one > after)]
        return PageMeta(left[:limit], limit, is_descending), json.dumps(left[:limit]).encode(), len(left) > limit

    listed, token = [], ""
    while token is not None:
        body, token = merge_pages([page_of(node, token) for node in range(3)])
        listed += json.loads(body)
    assert listed == sorted(places, reverse=is_descending)


def test_one_machine_says_that_it_has_no_nodes(tmp_path):
    with Gateway(tmp_path, "--backend=process", "--pool=0") as gateway:
        ended = firecell("node", "list", cwd=tmp_path, env=on(gateway))
    assert ended.returncode
    assert "only `serve --cluster` has nodes" in ended.stderr


def test_merged_lists_are_oldest_first_and_without_repeats():
    whole, later = (
        {"id": "a", "created_at": "2030-01-01T00:00:01Z"},
        {"id": "b", "created_at": "2030-01-01T00:00:01.5Z"},
    )
    bodies = map(msgspec.json.encode, ([later], [], [whole, later]))
    assert json.loads(merge_lists(bodies)) == [whole, later]


@pytest.mark.parametrize(("ending", "code"), [("os.kill(os.getpid(), signal.SIGSTOP)", -9), ("armed.close()", 0)])
def test_the_watchdog_kills_a_frozen_worker_and_spares_one_that_has_stopped(ending, code):
    worker = f"""
import os, signal
from firecell._cluster import watchdog
armed = watchdog.Watchdog(watchdog.now() + 3600)
armed.extend(watchdog.now() + {0.2 if code else 3600})
{ending}
"""
    assert subprocess.run([sys.executable, "-c", worker], timeout=90).returncode == code


def test_the_largest_disk_fits_in_the_ten_thousand_parts_that_s3_takes(tmp_path):
    with (tmp_path / "disk").open("wb") as disk:
        disk.write(b"x" * 2**27)
        disk.truncate(2**40)
    assert len(next(_parts(tmp_path / "disk"))) * 10_000 > 1.01 * 2**40


@pytest.mark.skipif(not WEED, reason="SeaweedFS is not installed: put `weed` on PATH, or name it in FIRECELL_TEST_WEED")
def test_a_bucket_keeps_holes_and_modes_shares_images_and_notices_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", ACCESS_KEY)
    monkeypatch.setenv("SECRET", SECRET_KEY)
    (tmp_path / "s3").mkdir()
    (shared := tmp_path / "taken/machine/shared").mkdir(parents=True)
    (shared / "runsc").write_bytes(b"a program")
    (shared / "runsc").chmod(0o555)
    (tmp_path / "taken/empty").touch()
    with (tmp_path / "taken/machine/memory").open("wb") as memory:
        memory.seek(2**30)
        memory.write(noise := os.urandom(100_000))
        memory.truncate(2**31)
    files = [path for path in (tmp_path / "taken").rglob("*") if path.is_file()]
    with seaweed(tmp_path / "s3") as s3:
        place = S3Prefix(bucket="lake", endpoint=s3.meta.endpoint_url, access_key_env="KEY", secret_key_env="SECRET")
        bucket = Bucket(place, tmp_path / "shared")
        for name in ("first", "second"):
            bucket.put(name, tmp_path / "taken", files)
            assert bucket.get(name, tmp_path / name)
        sizes = {item["Key"]: item["Size"] for item in s3.list_objects_v2(Bucket="lake")["Contents"]}
        assert (len([key for key in sizes if key.startswith("shared/")]), max(sizes.values()) < 2**18) == (1, True)
        with (tmp_path / "second/machine/memory").open("rb") as memory:
            assert os.pread(memory.fileno(), len(noise) + 2, 2**30 - 1) == b"\0" + noise + b"\0"
            assert (memory.seek(0, os.SEEK_END), os.fstat(memory.fileno()).st_blocks < 2**12) == (2**31, True)
        program = tmp_path / "second/machine/shared/runsc"
        assert program.samefile(tmp_path / "first/machine/shared/runsc")
        assert (program.read_bytes(), program.stat().st_mode & 0o777) == (b"a program", 0o555)
        assert (tmp_path / "second/empty").read_bytes() == b""

        s3.put_object(Bucket="lake", Key="first/files/machine/memory", Body=b"cut")
        with pytest.raises(SnapshotUnusable, match="memory is not whole"):
            bucket.get("first", tmp_path / "third")
        s3.put_object(Bucket="lake", Key="first/index.json", Body=b'{"format": 2}')
        with pytest.raises(SnapshotUnusable, match="needs a later firecell"):
            bucket.get("first", tmp_path / "third")
        bucket.delete("first")
        assert not bucket.get("first", tmp_path / "third")
        assert not [*tmp_path.glob("third"), *tmp_path.glob("*.partial")]
