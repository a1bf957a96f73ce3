"""OCI image archives, sound and otherwise."""

import gzip
import hashlib
import io
import json
import tarfile

import pyarrow

KIND = "application/vnd.oci.image"


def entry(name, content=b"", **fields):
    info = tarfile.TarInfo(name)
    info.size = len(content)
    for field, value in fields.items():
        setattr(info, field, value)
    return info, content


def folder(name):
    return entry(name, type=tarfile.DIRTYPE, mode=0o755)


def symlink(name, target):
    return entry(name, type=tarfile.SYMTYPE, linkname=str(target))


def tar(*entries):
    with io.BytesIO() as packed:
        with tarfile.open(fileobj=packed, mode="w") as archive:
            for info, content in entries:
                archive.addfile(info, io.BytesIO(content))
        return packed.getvalue()


def zstd(content):
    """Compress as zstd:chunked does, in several frames and with one to be skipped."""
    frames = [pyarrow.compress(part, "zstd", asbytes=True) for part in (content[:700], content[700:])]
    return b"".join(frames) + b"\x50\x2a\x4d\x18\x03\0\0\0toc"


def digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


class Layout:
    def __init__(self):
        self.files = {"oci-layout": b'{"imageLayoutVersion": "1.0.0"}'}

    def blob(self, content, kind, **more):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.files[f"blobs/{digest(content).replace(':', '/')}"] = content
        return {"mediaType": kind, "digest": digest(content), "size": len(content), **more}

    def image(self, layers, env=(), architecture="amd64", compress="gzip"):
        rootfs = {"type": "layers", "diff_ids": list(map(digest, layers))}
        config = {"os": "linux", "architecture": architecture, "config": {"Env": list(env)}, "rootfs": rootfs}
        packed = map(
            {"gzip": lambda layer: gzip.compress(layer, 1, mtime=0), "zstd": zstd}.get(compress, bytes), layers
        )
        manifest = {
            "schemaVersion": 2,
            "config": self.blob(config, f"{KIND}.config.v1+json"),
            "layers": [
                self.blob(layer, f"{KIND}.layer.v1.tar{f'+{compress}' if compress else ''}") for layer in packed
            ],
        }
        return self.blob(manifest, f"{KIND}.manifest.v1+json")

    def index(self, *manifests):
        self.files["index.json"] = json.dumps({"schemaVersion": 2, "manifests": manifests}).encode()
        return self

    def archive(self):
        return tar(*(entry(name, content) for name, content in self.files.items()))


def archive_of(*layers, **options):
    layout = Layout()
    return layout.index(layout.image(layers, **options)).archive()
