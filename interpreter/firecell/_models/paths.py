"""Paths of files in a sandbox. A name there is any bytes, and in JSON it must be Unicode, so it is spelled.

UTF-8 is spelled as itself. Any other byte is U+FFFD, `%` and two hex digits, and so is each byte of a U+FFFD that
would be mistaken for the start of that.
"""

import re
from pathlib import PurePath

from firecell._errors import InvalidRequest

SandboxPath = str | bytes | PurePath

_HOME = "/home/user"
_MAX_PATH_BYTES = 4000
_MAX_DEPTH = 100

_NEEDS_SPELLING = re.compile("[\udc80-\udcff]|\ufffd(?=%[89A-F][0-9A-F])")
_SPELLED_BYTE = re.compile("\ufffd%([89A-F][0-9A-F])")


def spell(name: bytes) -> str:
    return _NEEDS_SPELLING.sub(
        lambda found: "".join(f"\ufffd%{byte:X}" for byte in found[0].encode(errors="surrogateescape")),
        name.decode(errors="surrogateescape"),
    )


def name_bytes(path: str) -> bytes:
    """Undo `spell`. Python's own escapes, as from `os.listdir`, are understood too."""
    try:
        return _SPELLED_BYTE.sub(lambda found: chr(0xDC00 + int(found[1], 16)), path).encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise InvalidRequest(f"path {path!r} is not valid Unicode") from None


def relative_path(path: SandboxPath) -> str:
    """Spell `path` relative to the sandbox's home, refusing one that names anything outside it, or a folder."""
    path = as_text(path)
    if not (relative := relative_folder(path)) or path.endswith("/"):
        raise InvalidRequest(f"path {path!r} does not name a file")
    return relative


def relative_entry(path: SandboxPath) -> str:
    """The same for a file or a folder, but not the home itself."""
    if not (relative := relative_folder(path)):
        raise InvalidRequest(f"path {as_text(path)!r} is the home folder itself; name something in it")
    return relative


def relative_folder(path: SandboxPath) -> str:
    """The same for a folder. The home is the empty string."""
    path = as_text(path)
    inside = "" if path == _HOME else path.removeprefix(f"{_HOME}/")
    if len(inside) > 4 * _MAX_PATH_BYTES or len(raw := name_bytes(inside)) > _MAX_PATH_BYTES:
        raise InvalidRequest(f"path is longer than {_MAX_PATH_BYTES} bytes")
    names = [name for name in raw.split(b"/") if name not in (b"", b".")]
    if len(names) > _MAX_DEPTH:
        raise InvalidRequest(f"path is more than {_MAX_DEPTH} folders deep")
    if b"\0" in raw:
        raise InvalidRequest(f"path {path!r} holds a NUL character")
    if b".." in names or raw.startswith(b"/"):
        raise InvalidRequest(f"path {path!r} must stay within {_HOME}/ and have no '..'")
    return spell(b"/".join(names))


def is_plain(path: str) -> bool:
    """Whether a path that a sandbox gave stays inside any folder that it is joined to."""
    try:
        return relative_path(path) == path
    except InvalidRequest:
        return False


def join(folder: str, path: str) -> str:
    return f"{folder}/{path}" if folder else path


def below(folder: str, path: str) -> str:
    """Undo `join`."""
    if not path.startswith(join(folder, "")):
        raise InvalidRequest(f"path {path!r} is not in the folder {folder!r}")
    return path.removeprefix(join(folder, ""))


def as_text(path: SandboxPath) -> str:
    if isinstance(path, bytes):
        return spell(path)
    if isinstance(path, PurePath):
        return path.as_posix()
    if not isinstance(path, str):
        raise InvalidRequest(f"a path must be text, bytes or a PurePath, not {type(path).__name__}")
    return path
