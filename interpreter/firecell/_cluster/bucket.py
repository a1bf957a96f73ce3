"""Folders in S3. Each file is an object of its blocks that hold data, and `index.json`, written last, lists them.

The large files that exact snapshots share are stored once, under their checksum, and a node links to its one copy.
"""

import base64
import contextlib
import functools
import hashlib
import itertools
import os
import secrets
import shutil
import struct
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from firecell._config.data import S3Prefix
from firecell._datasources.origin import OriginError
from firecell._datasources.s3 import client_for, translating_errors
from firecell._errors import DiskFull, FirecellError, SnapshotUnusable
from firecell._snapshots import manifest
from firecell._util.files import blocks_with_data, checksum
from firecell._util.formats import LaterFormat, decode_versioned

FORMAT = 1

_INDEX = "index.json"
# Before each block: its offset and its length.
_BLOCK = struct.Struct(">QI")
_PART_BYTES = 16 * 2**20
# S3 takes 10,000, and the blocks' headers need a few.
_MAX_PARTS = 9_000


class BucketFailed(FirecellError):
    code = "bucket-failed"
    status = 503


class _File(Struct, omit_defaults=True):
    size: int
    mode: int
    shared: Annotated[str, Meta(pattern="^[0-9a-f]{64}$")] | None = None


class _Index(Struct):
    format: int
    files: dict[str, _File]


class Bucket:
    """The cluster's S3 bucket. Its calls block, and any thread may make them."""

    def __init__(self, place: S3Prefix, shared_files: Path) -> None:
        self._bucket = place.bucket
        self._prefix = place.prefix and place.prefix.removesuffix("/") + "/"
        self._shared_files = shared_files
        self._sharing = threading.Lock()
        self._checksums: dict[tuple[int, int, int], str] = {}
        with _translating_errors("list the bucket"):
            self._client = client_for(place)
            self._client.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix, MaxKeys=1)

    def put(self, name: str, folder: Path, files: Iterable[Path]) -> None:
        index = _Index(FORMAT, {})
        with _translating_errors("take a snapshot"):
            for path in files:
                relative, status = str(path.relative_to(folder)), path.stat()
                index.files[relative] = file = _File(status.st_size, status.st_mode & 0o777)
                if path.is_relative_to(folder / manifest.SHARED):
                    file.shared = self._share(path)
                else:
                    self._upload(f"{name}/files/{relative}", path)
            self._client.put_object(**self._at(f"{name}/{_INDEX}"), **_body(msgspec.json.encode(index)))

    def get(self, name: str, folder: Path) -> bool:
        """Download a folder, which appears whole or not at all. Return False if the bucket has none of that name."""
        partial = folder.with_name(f"{secrets.token_hex(8)}.partial")
        try:
            with _translating_errors("give a snapshot"):
                if (index := self._index(name)) is None:
                    return False
                partial.mkdir(mode=0o700)
                for relative, file in index.files.items():
                    if not (path := (partial / relative).resolve()).is_relative_to(partial.resolve()):
                        raise SnapshotUnusable("the snapshot is damaged: its index names a file outside it")
                    path.parent.mkdir(parents=True, exist_ok=True)
                    if file.shared:
                        path.hardlink_to(self._shared_copy(file))
                    else:
                        self._download(f"{name}/files/{relative}", file, path)
                partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return True

    def delete(self, name: str) -> None:
        with _translating_errors("delete a snapshot"):
            pages = self._client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=self._bucket, Prefix=f"{self._prefix}{name}/"):
                for item in page.get("Contents", []):
                    self._client.delete_object(Bucket=self._bucket, Key=item["Key"])

    def _at(self, key: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + key}

    def _index(self, name: str) -> _Index | None:
        try:
            text = self._client.get_object(**self._at(f"{name}/{_INDEX}"))["Body"].read()
            return decode_versioned(text, _Index, FORMAT)
        except self._client.exceptions.NoSuchKey:
            return None
        except LaterFormat as error:
            raise SnapshotUnusable(f"the stored snapshot {error}") from None
        except msgspec.DecodeError as error:
            raise SnapshotUnusable(f"the snapshot is damaged: its index cannot be read: {error}") from None

    def _share(self, path: Path) -> str:
        status = path.stat()
        with self._sharing:
            if (identity := (status.st_ino, status.st_size, status.st_mtime_ns)) not in self._checksums:
                self._checksums[identity] = checksum(path)
            digest = self._checksums[identity]
            key = f"shared/{digest}"
            if not self._client.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix + key).get("Contents"):
                self._upload(key, path)
        return digest

    def _shared_copy(self, file: _File) -> Path:
        path = self._shared_files / f"{file.shared}-{file.size}-{file.mode:o}"
        with self._sharing:
            if not path.exists():
                path.parent.mkdir(mode=0o700, exist_ok=True)
                (partial := path.with_suffix(".partial")).unlink(missing_ok=True)
                self._download(f"shared/{file.shared}", file, partial)
                if checksum(partial) != file.shared:
                    raise SnapshotUnusable("the snapshot is damaged: a file of its image does not match its checksum")
                partial.rename(path)
        return path

    def _upload(self, key: str, path: Path) -> None:
        with contextlib.closing(_parts(path)) as parts:  # type: ignore[type-var]
            if len(first := next(parts, b"")) < _PART_BYTES:
                self._client.put_object(**self._at(key), **_body(first))
                return
            upload = self._at(key) | {"UploadId": self._client.create_multipart_upload(**self._at(key))["UploadId"]}
            send = functools.partial(self._client.upload_part, **upload)
            try:
                sent = [
                    {"PartNumber": number, "ETag": send(PartNumber=number, **_body(part))["ETag"]}
                    for number, part in enumerate(itertools.chain([first], parts), 1)
                ]
                self._client.complete_multipart_upload(**upload, MultipartUpload={"Parts": sent})
            except BaseException:
                with contextlib.suppress(Exception):
                    self._client.abort_multipart_upload(**upload)
                raise

    def _download(self, key: str, file: _File, path: Path) -> None:
        damaged = SnapshotUnusable(f"the snapshot is damaged: {path.name} is not whole in the bucket")
        try:
            body = self._client.get_object(**self._at(key))["Body"]
        except self._client.exceptions.NoSuchKey:
            raise damaged from None
        with contextlib.closing(body), path.open("xb") as target:
            while header := body.read(_BLOCK.size):
                offset, length = _BLOCK.unpack(header.ljust(_BLOCK.size, b"\xff"))
                if length > _PART_BYTES or offset + length > file.size or len(block := body.read(length)) < length:
                    raise damaged
                target.seek(offset)
                target.write(block)
            target.truncate(file.size)
            os.fchmod(target.fileno(), file.mode & 0o777)


def _body(content: bytes) -> dict[str, bytes | str]:
    """Return an upload's arguments, with the one checksum that every server verifies."""
    digest = hashlib.md5(content, usedforsecurity=False).digest()
    return {"Body": content, "ContentMD5": base64.b64encode(digest).decode()}


def _parts(path: Path) -> Iterator[bytes]:
    part, part_bytes = bytearray(), max(_PART_BYTES, path.stat().st_size // _MAX_PARTS)
    with path.open("rb", buffering=0) as file:
        for offset, block in blocks_with_data(file.fileno()):
            part += _BLOCK.pack(offset, len(block)) + block
            if len(part) >= part_bytes:
                yield bytes(part)
                part.clear()
    if part:
        yield bytes(part)


@contextlib.contextmanager
def _translating_errors(doing: str) -> Iterator[None]:
    try:
        with translating_errors(doing):
            yield
    except OriginError as error:
        raise BucketFailed(f"the cluster's bucket failed: {error}") from None
    except OSError as error:
        raise DiskFull(f"the node cannot use its copy of a snapshot: {error.strerror or error}") from None
