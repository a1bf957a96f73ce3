"""Paths of files in a sandbox. A name there is any bytes and JSON takes only Unicode, so names are escaped.

UTF-8 stands for itself. Any other byte becomes U+FFFD, `%` and two hex digits, and so does each byte of a U+FFFD that
would be mistaken for the start of such an escape.
"""

import re
from pathlib import PurePath

from firecell._errors import InvalidRequest
from firecell._models.contexts import HOME

SandboxPath = str | bytes | PurePath

# The guest has this list too, but a remote client loads none of its code. /var/tmp is a link to /tmp.
_WRITABLE = (HOME, "/workspace", "/mnt/data", "/tmp", "/var/tmp", "/dev/shm", "/var/cache")
_MAX_PATH_BYTES = 4000
_MAX_DEPTH = 100

_NEEDS_ESCAPE = re.compile("[\udc80-\udcff]|\ufffd(?=%[89A-F][0-9A-F])")
_ESCAPED_BYTE = re.compile("\ufffd%([89A-F][0-9A-F])")


def escape_name(name: bytes) -> str:
    return _NEEDS_ESCAPE.sub(
        lambda found: "".join(f"\ufffd%{byte:X}" for byte in found[0].encode(errors="surrogateescape")),
        name.decode(errors="surrogateescape"),
    )


def unescape_name(path: str) -> bytes:
    """Undo `escape_name`. Python's own surrogate escapes, as from `os.listdir`, are understood too."""
    try:
        return _ESCAPED_BYTE.sub(lambda found: chr(0xDC00 + int(found[1], 16)), path).encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise InvalidRequest(f"path {path!r} is not valid Unicode") from None


def relative_path(path: SandboxPath) -> str:
    """Normalise a file's path: relative to the home if it lies there, and otherwise absolute."""
    path = as_text(path)
    if (normal := relative_folder(path)) in ("", "/") or path.endswith("/"):
        raise InvalidRequest(f"path {path!r} does not name a file")
    return normal


def relative_entry(path: SandboxPath) -> str:
    """Normalise the path of a file or folder that is to be moved or deleted."""
    if not (normal := relative_folder(path)):
        raise InvalidRequest(f"path {as_text(path)!r} is the home folder itself; name something in it")
    if any(is_within(folder, normal) for folder in _WRITABLE):
        raise InvalidRequest(f"path {normal!r} is a folder that every sandbox has; name something in it")
    return normal


def relative_folder(path: SandboxPath) -> str:
    """Normalise a folder's path, as `relative_path` does a file's. The home is the empty string."""
    path = as_text(path)
    inside = path.removeprefix(f"{HOME}/").lstrip("/")
    if len(inside) > 4 * _MAX_PATH_BYTES or len(raw := unescape_name(inside)) > _MAX_PATH_BYTES:
        raise InvalidRequest(f"path is longer than {_MAX_PATH_BYTES} bytes")
    names = [name for name in raw.split(b"/") if name not in (b"", b".")]
    if len(names) > _MAX_DEPTH:
        raise InvalidRequest(f"path is more than {_MAX_DEPTH} folders deep")
    if b"\0" in raw:
        raise InvalidRequest(f"path {path!r} holds a NUL character")
    if b".." in names:
        raise InvalidRequest(f"path {path!r} may not hold '..'; give an absolute path")
    normal = escape_name(b"/".join(names))
    if not path.startswith("/") or path.startswith(f"{HOME}/"):
        return normal
    return f"/{normal}"[len(HOME) + 1 :] if is_within(f"/{normal}", HOME) else f"/{normal}"


def absolute(path: str) -> str:
    """Undo `relative_folder`."""
    return path if path.startswith("/") else join(HOME, path).removesuffix("/")


def is_within(path: str, folder: str) -> bool:
    """Return whether `path` is `folder` or lies in it. Both are absolute."""
    return path == folder or path.startswith(join(folder, ""))


def is_writable(path: str) -> bool:
    """Return whether `path` lies in the sandbox's own storage."""
    return any(is_within(absolute(path), folder) for folder in _WRITABLE)


def is_safe_relative(path: str) -> bool:
    """Return whether a path that a sandbox gave stays inside any folder that it is joined to."""
    return not path.startswith("/") and is_canonical(path)


def is_canonical(path: str) -> bool:
    """Return whether a file's path is valid and already normalised."""
    try:
        return relative_path(path) == path
    except InvalidRequest:
        return False


def join(folder: str, path: str) -> str:
    return f"{folder.removesuffix('/')}/{path}" if folder else path


def path_below(folder: str, path: str) -> str:
    """Undo `join`."""
    if not path.startswith(join(folder, "")):
        raise InvalidRequest(f"path {path!r} is not in the folder {folder!r}")
    return path.removeprefix(join(folder, ""))


def as_text(path: SandboxPath) -> str:
    if isinstance(path, bytes):
        return escape_name(path)
    if isinstance(path, PurePath):
        return path.as_posix()
    if not isinstance(path, str):
        raise InvalidRequest(f"a path must be text, bytes or a PurePath, not {type(path).__name__}")
    return path
