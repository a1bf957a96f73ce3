"""Paths of files in a sandbox. A name there is any bytes, and in JSON it must be Unicode, so it is spelled.

UTF-8 is spelled as itself. Any other byte is U+FFFD, `%` and two hex digits, and so is each byte of a U+FFFD that
would be mistaken for the start of that.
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

_NEEDS_SPELLING = re.compile("[\udc80-\udcff]|\ufffd(?=%[89A-F][0-9A-F])")
_SPELLED_BYTE = re.compile("\ufffd%([89A-F][0-9A-F])")


def escape_name(name: bytes) -> str:
    return _NEEDS_SPELLING.sub(
        lambda found: "".join(f"\ufffd%{byte:X}" for byte in found[0].encode(errors="surrogateescape")),
        name.decode(errors="surrogateescape"),
    )


def unescape_name(path: str) -> bytes:
    """Undo `escape_name`. Python's own escapes, as from `os.listdir`, are understood too."""
    try:
        return _SPELLED_BYTE.sub(lambda found: chr(0xDC00 + int(found[1], 16)), path).encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise InvalidRequest(f"path {path!r} is not valid Unicode") from None


def relative_path(path: SandboxPath) -> str:
    """Spell a file's path: relative to the home if it lies there, and otherwise absolute."""
    path = as_text(path)
    if (spelled := relative_folder(path)) in ("", "/") or path.endswith("/"):
        raise InvalidRequest(f"path {path!r} does not name a file")
    return spelled


def relative_entry(path: SandboxPath) -> str:
    """The same for a file or a folder that can be moved or deleted."""
    if not (spelled := relative_folder(path)):
        raise InvalidRequest(f"path {as_text(path)!r} is the home folder itself; name something in it")
    if any(is_within(folder, spelled) for folder in _WRITABLE):
        raise InvalidRequest(f"path {spelled!r} is a folder that every sandbox has; name something in it")
    return spelled


def relative_folder(path: SandboxPath) -> str:
    """The same for a folder. The home is the empty string."""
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
    spelled = escape_name(b"/".join(names))
    if not path.startswith("/") or path.startswith(f"{HOME}/"):
        return spelled
    return f"/{spelled}"[len(HOME) + 1 :] if is_within(f"/{spelled}", HOME) else f"/{spelled}"


def absolute(path: str) -> str:
    """Undo `relative_folder`."""
    return path if path.startswith("/") else join(HOME, path).removesuffix("/")


def is_within(path: str, folder: str) -> bool:
    """Both are absolute. A folder is within itself."""
    return path == folder or path.startswith(join(folder, ""))


def is_writable(path: str) -> bool:
    """Whether it lies in a folder that is the sandbox's own."""
    return any(is_within(absolute(path), folder) for folder in _WRITABLE)


def is_safe_relative(path: str) -> bool:
    """Whether a path that a sandbox gave stays inside any folder that it is joined to."""
    return not path.startswith("/") and is_canonical(path)


def is_canonical(path: str) -> bool:
    """Whether every call would take this path of a file as it is."""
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
