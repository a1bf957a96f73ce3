"""An OCI image archive as a base. It is hostile: all of it is checked here, and then umoci applies its layers."""

import gzip
import hashlib
import io
import re
import tarfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Annotated, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct

from firecell._errors import InvalidRequest
from firecell._images import recipe
from firecell._images.commands import run_unshared

PACKAGE_OF_TOOL = {"umoci": "umoci"}
MAX_BYTES = 32 * 2**30
MAX_ENTRIES = 2_000_000

_MAX_BLOBS, _MAX_LAYERS, _MAX_NESTED_INDEXES, _MAX_DEPTH = 4096, 128, 4, 128
_MAX_DOCUMENT_BYTES, _MAX_ENV_BYTES = 4 * 2**20, 2**13
_CHUNK_BYTES = 2**16
_BLOB = re.compile(r"blobs/sha256/[0-9a-f]{64}")
_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_TYPE = "application/vnd.oci.image"
_CONFIG_TYPES = ("", f"{_TYPE}.config.v1+json", "application/vnd.docker.container.image.v1+json")
_INDEX, _TAG = "index.json", "base"

_Document = TypeVar("_Document")


class _BadArchive(Exception):
    pass


class _Platform(Struct):
    os: str = "linux"
    architecture: str = "amd64"
    variant: str | None = None

    @property
    def is_ours(self) -> bool:
        return (self.os, self.architecture) == ("linux", "amd64")


class _Descriptor(Struct, rename="camel", omit_defaults=True):
    digest: Annotated[str, Meta(pattern=r"\Asha256:[0-9a-f]{64}\Z")]
    size: int
    media_type: str = ""
    artifact_type: str | None = None
    platform: _Platform | None = None
    annotations: dict[str, str] | None = None


class _Listing(Struct, rename="camel", omit_defaults=True):
    """An OCI index, which has `manifests`, or a manifest, which has the other fields."""

    schema_version: int
    manifests: list[_Descriptor] = []
    config: _Descriptor | None = None
    layers: Annotated[list[_Descriptor], Meta(max_length=_MAX_LAYERS)] = []
    artifact_type: str | None = None


class _Image(NamedTuple):
    variant: str
    config: _Descriptor
    layers: list[_Descriptor]


class _Settings(Struct, rename="pascal"):
    env: list[str] | None = None


class _Config(_Platform):
    config: _Settings | None = None


class _Bounded(io.BufferedIOBase):
    """A bounded reader of a plain or gzipped archive. Alone, tarfile would read a header of any size into memory."""

    def __init__(self, file: io.BufferedReader) -> None:
        self.is_compressed = file.peek(2).startswith(_GZIP)
        self._file = gzip.GzipFile(fileobj=file) if self.is_compressed else file

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= _CHUNK_BYTES:
            raise _BadArchive(f"it has a header of more than {_CHUNK_BYTES // 1024} KiB")
        _check_size(self.tell())
        return self._file.read(size)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if offset < self.tell() - _CHUNK_BYTES or whence != io.SEEK_SET:
            raise _BadArchive("its entries overlap")
        _check_size(offset)
        return self._file.seek(offset)

    def tell(self) -> int:
        return self._file.tell()


def unpack(archive: Path, layout: Path, root: Path, on_line: Callable[[str], None]) -> dict[str, str]:
    """Fill the new folder `root`, and return the image's variables. `layout` is an empty folder to work in."""
    env = lay_out(archive, layout)
    # umoci takes the first colon for the start of the tag.
    command = ["umoci", "raw", "unpack", "--image", f".:{_TAG}", str(root)]
    run_unshared(["env", "--chdir", layout, *command], on_line, f"unpacking {archive}")
    return env


def lay_out(archive: Path, layout: Path) -> dict[str, str]:
    """Check the archive, write its one image for this platform as an OCI layout, and return the image's variables."""
    try:
        (layout / "blobs/sha256").mkdir(parents=True)
        _extract(_without_zstd(archive, layout, 0), layout)
        _, config, layers = _choose_image(layout)
        described = _read(_blob(layout, config), _Config)
        if not described.is_ours:
            raise _BadArchive(f"it is for {described.os!r} on {described.architecture!r}, not for Linux on amd64")
        _write_index(layout, config, _checked_layers(layout, layers))
        return _variables(described)
    except (_BadArchive, tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile, RecursionError, ValueError) as error:
        raise InvalidRequest(f"{archive} cannot be a base: {error}") from None


def _extract(archive: Path, layout: Path) -> None:
    """Extract the index and the blobs, and nothing else, so no name or link of the archive's choosing is made."""
    total = 0
    with archive.open("rb") as file, tarfile.TarFile(fileobj=_Bounded(file)) as entries:
        for number, entry in enumerate(entries):
            _check_size(total := total + _size_of(entry))
            if number == _MAX_BLOBS:
                raise _BadArchive(f"it has more than {_MAX_BLOBS:,} files")
            name = entry.name.removeprefix("./")
            if entry.isreg() and (name == _INDEX or _BLOB.fullmatch(name)) and (content := entries.extractfile(entry)):
                digest = _copy(content, layout / name)
                if name != _INDEX and not name.endswith(digest):
                    raise _BadArchive(f"{name} does not match its digest")
    if not (layout / _INDEX).exists():
        remedy = "use `docker save` of Docker 25 or later, `podman save --format oci-archive`, or skopeo's oci-archive"
        raise _BadArchive(f"it has no {_INDEX}, so it is no OCI archive; {remedy}")


def _copy(content: IO[bytes], target: Path) -> str:
    digest = hashlib.sha256()
    with target.open("wb") as file:
        # `read` would fill tarfile's buffer, which since Python 3.14 is more than `_Bounded` gives at once.
        while chunk := content.read1(_CHUNK_BYTES):  # type: ignore[attr-defined]
            digest.update(chunk)
            file.write(chunk)
    return digest.hexdigest()


def _without_zstd(path: Path, layout: Path, bytes_so_far: int) -> Path:
    """Return the file, or if it is compressed with zstd, a new blob of its content. umoci 0.4 cannot read zstd."""
    with path.open("rb") as file:
        if file.read(len(_ZSTD)) != _ZSTD:
            return path
    digest = hashlib.sha256()
    with (plain := layout / "plain").open("wb") as target:
        for chunk in _zstd_chunks(path):
            _check_size(bytes_so_far + target.tell() + len(chunk))
            digest.update(chunk)
            target.write(chunk)
    return plain.rename(layout / "blobs/sha256" / digest.hexdigest())


def _zstd_chunks(path: Path) -> Iterator[bytes]:
    # It is slow to import. Python has zstd only since 3.14.
    import pyarrow

    with path.open("rb") as file, pyarrow.CompressedInputStream(file, "zstd") as stream:
        try:
            while chunk := stream.read(_CHUNK_BYTES):
                yield chunk
        except OSError as error:
            raise _BadArchive(f"its zstd data is damaged: {error}") from None


def _choose_image(layout: Path) -> _Image:
    """Choose the image of the lowest variant, which asks least of the CPU."""
    found = list(_images_in(layout, _read(layout / _INDEX, _Listing), set()))
    # Docker lists all of an image's variants, and saves the layers of those that it has pulled.
    found = [one for one in found if all(_path_of(layout, layer).exists() for layer in one.layers)] or found
    lowest = min((one.variant for one in found), default="")
    # The same image may be there with gzip and with zstd.
    chosen = {one.config.digest: one for one in found if one.variant == lowest}
    if len(chosen) != 1:
        raise _BadArchive(f"it must hold one image for Linux on amd64, and holds {len(chosen)}")
    return chosen.popitem()[1]


def _images_in(layout: Path, index: _Listing, seen: set[str], depth: int = 1) -> Iterator[_Image]:
    """Yield an index's images for this platform, and not their signatures, attestations or other artifacts."""
    if depth > _MAX_NESTED_INDEXES:
        raise _BadArchive(f"its indexes are nested more than {_MAX_NESTED_INDEXES} deep")
    ours = [one for one in index.manifests if not one.platform or one.platform.is_ours]
    for entry in [one for one in ours if _path_of(layout, one).exists()] or ours:
        if entry.digest in seen or entry.artifact_type not in (None, *_CONFIG_TYPES):
            continue
        seen.add(entry.digest)
        listing = _read(_blob(layout, entry), _Listing)
        if listing.artifact_type not in (None, *_CONFIG_TYPES):
            continue
        # cosign's signatures have an image's config, and only their layers' type tells them apart.
        has_files = all(not layer.media_type or ".tar" in layer.media_type for layer in listing.layers)
        if listing.config is None:
            yield from _images_in(layout, listing, seen, depth + 1)
        elif listing.config.media_type in _CONFIG_TYPES and has_files:
            yield _Image((entry.platform and entry.platform.variant) or "v1", listing.config, listing.layers)


def _checked_layers(layout: Path, layers: list[_Descriptor]) -> list[_Descriptor]:
    """Check each layer, and give it the OCI media type of its content. umoci does not know Docker's names."""
    if not layers:
        raise _BadArchive("it has no layer")
    checked, total, count, stored = [], 0, 0, 0
    for layer in layers:
        blob = _without_zstd(_blob(layout, layer), layout, stored)
        stored += (size := blob.stat().st_size)
        with blob.open("rb") as file, tarfile.TarFile(fileobj=(stream := _Bounded(file))) as entries:
            while entry := entries.next():
                # tarfile remembers each.
                entries.members.clear()  # type: ignore[attr-defined]
                _check_size(total := total + max(_size_of(entry), entry.offset_data - entry.offset))
                if (count := count + 1) > MAX_ENTRIES:
                    raise _BadArchive(f"its layers have more than {MAX_ENTRIES:,} entries")
                _check_entry(entry)
            # tarfile ends in silence at a header that it cannot read, where umoci might go on.
            while rest := stream.read(_CHUNK_BYTES):
                if rest.strip(b"\0"):
                    raise _BadArchive("a layer has a damaged header, or data after its end")
        media_type = f"{_TYPE}.layer.v1.tar{'+gzip' if stream.is_compressed else ''}"
        checked.append(_Descriptor(f"sha256:{blob.name}", size, media_type))
    return checked


def _check_entry(entry: tarfile.TarInfo) -> None:
    """Refuse an unsafe entry. A symbolic link may name anything: umoci follows it inside the root."""
    for path in (entry.name, *([entry.linkname] if entry.islnk() else [])):
        parts = PurePosixPath(path).parts
        if ".." in parts or parts[-1:] in [(".wh..",), (".wh...",), (".wh.",)]:
            raise _BadArchive(f"a layer has {path[:200]!r}, which leads out of its folder")
        if len(parts) > _MAX_DEPTH:
            raise _BadArchive(f"a layer has folders more than {_MAX_DEPTH} deep")
    # The layer is mounted with overlayfs, which would take orders from these.
    if any(".xattr.trusted." in name for name in entry.pax_headers):
        raise _BadArchive(f"a layer gives {entry.name[:200]!r} a trusted attribute")


def _write_index(layout: Path, config: _Descriptor, layers: list[_Descriptor]) -> None:
    config = _Descriptor(config.digest, config.size, f"{_TYPE}.config.v1+json")
    manifest = msgspec.json.encode(_Listing(2, config=config, layers=layers))
    (layout / "blobs/sha256" / (digest := hashlib.sha256(manifest).hexdigest())).write_bytes(manifest)
    tag = {"org.opencontainers.image.ref.name": _TAG}
    entry = _Descriptor(f"sha256:{digest}", len(manifest), f"{_TYPE}.manifest.v1+json", annotations=tag)
    (layout / _INDEX).write_bytes(msgspec.json.encode(_Listing(2, [entry])))
    (layout / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')


def _variables(described: _Config) -> dict[str, str]:
    lines = (described.config and described.config.env) or []
    if len(msgspec.json.encode(lines)) > _MAX_ENV_BYTES:
        raise _BadArchive(f"its variables take more than {_MAX_ENV_BYTES // 1024} KiB")
    return {
        name: value
        for name, _, value in (line.partition("=") for line in lines if "\0" not in line)
        if name not in recipe.RESERVED_VARIABLES and re.match(recipe.VARIABLE_NAME, name)
    }


def _path_of(layout: Path, descriptor: _Descriptor) -> Path:
    return layout / "blobs" / descriptor.digest.replace(":", "/")


def _blob(layout: Path, descriptor: _Descriptor) -> Path:
    path = _path_of(layout, descriptor)
    if not path.exists():
        raise _BadArchive(f"it lacks {descriptor.digest}")
    if path.stat().st_size != descriptor.size:
        raise _BadArchive(f"{descriptor.digest} is not of the size that is listed")
    return path


def _read(path: Path, kind: type[_Document]) -> _Document:
    if path.stat().st_size > _MAX_DOCUMENT_BYTES:
        raise _BadArchive(f"{path.name} has more than {_MAX_DOCUMENT_BYTES // 2**20} MiB")
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except msgspec.DecodeError as error:
        raise _BadArchive(f"{path.name} is not valid: {error}") from None


def _size_of(entry: tarfile.TarInfo) -> int:
    if entry.size < 0:
        raise _BadArchive("an entry has a negative size")
    return entry.size


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_BYTES:
        raise _BadArchive(f"it unpacks to more than {MAX_BYTES / 2**30:g} GiB")
