"""A cluster that starts from the database and the bucket that each release left."""

import subprocess

import pytest

from firecell import Sandbox, SandboxNotFound
from support import stdout_of
from support.cluster import POSTGRES, WHY_NO_CLUSTER, Ray, eventually, shared_cluster
from support.releases import assert_same_replies, each_release, read_json, resumes, unpack


@each_release
@resumes
@pytest.mark.skipif(bool(WHY_NO_CLUSTER), reason=str(WHY_NO_CLUSTER))
@pytest.mark.timeout(400)
def test_its_tables_read_as_they_did_and_its_paused_sandbox_resumes(release, tmp_path):
    stored = unpack(release / "cluster.tar.xz", tmp_path / "stored")
    names, replies = read_json(release / "cluster.json").values()
    with Ray() as ray, shared_cluster(ray, tmp_path, "[audit]\nmax_age_days = 36500\n") as cluster:
        load = ["--no-psqlrc", "--quiet", "--set=ON_ERROR_STOP=1", f"--file={stored}/database.sql", cluster.database]
        subprocess.run([POSTGRES.with_name("psql"), *load], check=True)
        for file in filter(lambda path: path.is_file(), stored.glob("bucket/**/*")):
            cluster.s3.put_object(Bucket="lake", Key=str(file.relative_to(stored / "bucket")), Body=file.read_bytes())
        gateway = cluster.gateway()
        cluster.wait_until_whole()
        # Listings lack what no node has claimed yet.
        eventually(lambda: all(gateway.http.get(f"/v1/{kind}").json() for kind in ("sandboxes", "checkpoints")))
        assert_same_replies(gateway.http, replies)
        with pytest.raises(SandboxNotFound, match="it was destroyed"):
            Sandbox.connect(names["ended"], gateway.url, names["key"])

        code = "print(stage, open('note.txt').read(), os.environ['GIVEN'])"
        helper = Sandbox.connect(names["main"], gateway.url, names["sandbox_token"])
        assert stdout_of(helper, code) == "last kept at the start"
        box = Sandbox.connect(names["main"], gateway.url, names["key"])
        box.rollback("first")
        assert stdout_of(box, code) == "first kept at the start"
