"""The checks on an OCI archive. tests/images/test_built_images.py has its unpacking, which takes root."""

import gzip
import json
import tarfile
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from firecell import InvalidRequest
from firecell._images import oci
from support.oci import KIND, Layout, archive_of, digest, entry, symlink, tar, zstd

pytestmark = pytest.mark.on_newest_python

LAYER = tar(entry("etc/motd", b"hello"))


def lay_out(folder, content):
    (folder / "base.tar").write_bytes(content)
    (folder / "layout").mkdir()
    return oci.lay_out(folder / "base.tar", folder / "layout")


def changed(change):
    layout = Layout()
    layout.index(layout.image([LAYER], compress=False))
    change(layout, f"blobs/{digest(LAYER).replace(':', '/')}")
    return layout.archive()


def two_images():
    layout = Layout()
    return layout.index(layout.image([LAYER]), layout.image([LAYER], ["A=1"])).archive()


def header_only(name, **fields):
    return entry(name, **fields)[0].tobuf()


@pytest.mark.parametrize("outer", [bytes, gzip.compress, zstd])
def test_the_variables_are_taken_but_for_the_sandboxs_own(tmp_path, outer):
    env = ["PATH=/usr/local/bin", "A=b=c", "HOME=/root", "https_proxy=x", "not a name=1", "NUL=\0"]
    assert lay_out(tmp_path, outer(archive_of(LAYER, env=env))) == {"PATH": "/usr/local/bin", "A": "b=c"}


def test_of_several_platforms_ours_is_chosen(tmp_path):
    layout = Layout()
    images = [
        layout.image([LAYER], [f"FOR={name}"], name) | {"platform": {"os": "linux", "architecture": name}}
        for name in ("arm64", "amd64", "unknown")
    ]
    nested = layout.blob({"schemaVersion": 2, "manifests": images}, f"{KIND}.index.v1+json")
    assert lay_out(tmp_path, layout.index(nested, nested).archive()) == {"FOR": "amd64"}


def test_the_lowest_variant_that_was_saved_is_chosen_and_no_artifact(tmp_path):
    def variant(name, layer=LAYER, **options):
        platform = {"os": "linux", "architecture": "amd64", "variant": name}
        return layout.image([layer], [f"FOR={name}"], **options) | {"platform": platform}

    def artifact(config_kind, layer_kind, **fields):
        parts = {"config": layout.blob(b"{}", config_kind), "layers": [layout.blob(b"proof", layer_kind)]}
        return layout.blob({"schemaVersion": 2, **parts, **fields}, f"{KIND}.manifest.v1+json")

    layout = Layout()
    variants = [variant("v3"), variant("v2"), variant("v2", compress="zstd"), variant("v1", b"", compress=False)]
    variants.append(variant("v4"))
    for not_pulled in (digest(b""), variants[-1]["digest"]):
        del layout.files[f"blobs/{not_pulled.replace(':', '/')}"]
    layout.index(
        artifact(f"{KIND}.config.v1+json", "application/vnd.dev.cosign.simplesigning.v1+json"),
        artifact("application/vnd.cncf.helm.config.v1+json", "application/vnd.cncf.helm.chart.content.v1.tar+gzip"),
        artifact(f"{KIND}.config.v1+json", f"{KIND}.layer.v1.tar", artifactType="application/spdx+json"),
        layout.blob({"schemaVersion": 2, "manifests": variants}, f"{KIND}.index.v1+json"),
    )
    assert lay_out(tmp_path, layout.archive()) == {"FOR": "v2"}


def test_zeros_that_zstd_packs_count_toward_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(oci, "MAX_BYTES", 150_000)
    with pytest.raises(InvalidRequest, match="unpacks to more"):
        lay_out(tmp_path, archive_of(LAYER + bytes(100_000), LAYER + bytes(110_000), compress="zstd"))


def test_only_a_layouts_own_files_leave_the_archive(tmp_path):
    layout = Layout()
    layout.index(layout.image([LAYER]))
    strays = [entry("../stray", b"x"), entry(str(tmp_path / "absolute"), b"x"), symlink("blobs", tmp_path)]
    lay_out(tmp_path, tar(*strays, *(entry(f"./{name}", content) for name, content in layout.files.items())))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["base.tar", "layout"]
    assert sorted(path.name for path in (tmp_path / "layout").iterdir()) == ["blobs", "index.json", "oci-layout"]


UNFIT = {
    "does not match its digest": changed(lambda layout, name: layout.files.update({name: LAYER[::-1]})),
    "lacks sha256:": changed(lambda layout, name: layout.files.pop(name)),
    "is not of the size": changed(lambda layout, _: layout.index({"digest": digest(LAYER), "size": 1})),
    "not valid.*digest": changed(lambda layout, _: layout.index({"digest": "sha256:../../base.tar", "size": 1})),
    "no index.json.*Docker 25": tar(entry("manifest.json", b"[]")),
    "index.json has more than 4 MiB": tar(entry("index.json", json.dumps([0] * 2**21).encode())),
    "holds 2": two_images(),
    "'arm64', not for Linux on amd64": archive_of(LAYER, architecture="arm64"),
    "no layer": archive_of(),
    "length <= 128": archive_of(*[LAYER] * 129),
    "'a/../../etc/passwd', which leads out": archive_of(tar(entry("a/../../etc/passwd"))),
    "'../secret', which leads out": archive_of(tar(entry("a", type=tarfile.LNKTYPE, linkname="../secret"))),
    r"'\.wh\.\.\.', which leads out": archive_of(tar(entry(".wh..."))),
    "128 deep": archive_of(tar(entry("a/" * 200 + "b"))),
    "trusted attribute": archive_of(tar(entry("a", pax_headers={"SCHILY.xattr.trusted.overlay.redirect": "/"}))),
    "unpacks to more than 32 GiB": archive_of(header_only("bomb", size=2**40)),
    "header of more than 64 KiB": archive_of(header_only("long", type=tarfile.XHDTYPE, size=2**32)),
    "data after its end": archive_of(LAYER + header_only("unseen")),
    "zstd data is damaged": archive_of(zstd(LAYER)[:-20], compress=False),
    "'../packed', which leads out": archive_of(tar(entry("../packed")), compress="zstd"),
    "variables take more": archive_of(LAYER, env=["A=" + "x" * 10_000]),
    "cannot be a base: truncated header": b"no archive",
    "unexpected end of data": archive_of(LAYER, compress=False)[:4000],
}


@pytest.mark.parametrize("reason", UNFIT)
def test_an_unfit_archive_is_refused_with_the_reason(tmp_path, reason):
    with pytest.raises(InvalidRequest, match=reason):
        lay_out(tmp_path, UNFIT[reason])


@pytest.mark.parametrize(
    ("limit", "value", "message"), [("MAX_BYTES", 150_000, "unpacks to more"), ("MAX_ENTRIES", 1, "entries")]
)
def test_the_limits_cover_all_layers_together(tmp_path, monkeypatch, limit, value, message):
    monkeypatch.setattr(oci, limit, value)
    layer = tar(entry("zeros", bytes(100_000)))
    for name in ("one", "two"):
        (tmp_path / name).mkdir()
    assert lay_out(tmp_path / "one", archive_of(layer)) == {}
    with pytest.raises(InvalidRequest, match=message):
        lay_out(tmp_path / "two", archive_of(layer, layer))


@given(st.booleans(), st.dictionaries(st.integers(0, 5000), st.integers(0, 255), min_size=1, max_size=4))
def test_a_damaged_archive_is_refused_or_means_the_same(in_layer, damage):
    def damaged(content):
        return bytes(damage.get(place, byte) for place, byte in enumerate(content))

    layer = tar(entry("é" * 80, b"hello"), symlink("link", "/etc"))
    content = archive_of(damaged(layer), env=["A=1"]) if in_layer else damaged(archive_of(layer, env=["A=1"]))
    with tempfile.TemporaryDirectory() as folder:
        try:
            env = lay_out(Path(folder), content)
        except InvalidRequest:
            return
    assert env == {"A": "1"}
