"""Paths of files in a sandbox."""

from pathlib import PurePath

from firecell._errors import InvalidRequest

_HOME_PREFIX = "/home/user/"
_MAX_PATH_BYTES = 4000
_MAX_DEPTH = 100


def relative_path(path: str | PurePath) -> str:
    """Return `path` relative to the sandbox's home, refusing one that names anything outside it."""
    path = path.as_posix() if isinstance(path, PurePath) else path
    names = [name for name in path.removeprefix(_HOME_PREFIX).split("/") if name not in ("", ".")]
    try:
        size = len(path.encode())
    except UnicodeEncodeError:
        raise InvalidRequest(f"path {path!r} is not valid Unicode") from None
    if size > _MAX_PATH_BYTES:
        raise InvalidRequest(f"path is longer than {_MAX_PATH_BYTES} bytes")
    if len(names) > _MAX_DEPTH:
        raise InvalidRequest(f"path is more than {_MAX_DEPTH} folders deep")
    if not names or "\0" in path or path.endswith("/"):
        raise InvalidRequest(f"path {path!r} does not name a file")
    if ".." in names or path.removeprefix(_HOME_PREFIX).startswith("/"):
        raise InvalidRequest(f"path {path!r} must stay within {_HOME_PREFIX} and have no '..'")
    return "/".join(names)
