"""The hook that lays a sandbox's packages over the image's, as each Python program starts.

It is copied out of this package, so it imports nothing from it.
"""

import atexit
import os
import site
import sys

_PIP_DEFAULTS = {
    # The cache would take the sandbox's disk, and a place in each snapshot.
    "PIP_NO_CACHE_DIR": "1",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    # A refusal is final, and pip would wait 8 s for it to change.
    "PIP_RETRIES": "2",
}

_is_applied = False


def apply(prefix: str, own_folders: list[str], image_folders: list[str]) -> None:
    global _is_applied
    # pip builds a package apart from all that is installed.
    if _is_applied or "pip-build-env-" in os.environ.get("PYTHONPATH", ""):
        return
    _is_applied = True
    if _is_pip():
        _prepare_pip(prefix)
    sys.path += [folder for folder in image_folders if folder not in sys.path]
    put_first(own_folders, image_folders)
    for folder in filter(os.path.isdir, (*own_folders, *image_folders)):
        site.addsitedir(folder)


def put_first(own_folders: list[str], image_folders: list[str]) -> None:
    """Put the sandbox's packages before the image's, and after the standard library and the program's folder."""
    place = next((place for place, folder in enumerate(sys.path) if folder in image_folders), len(sys.path))
    sys.path[place:place] = [folder for folder in own_folders if folder not in sys.path]


def _is_pip() -> bool:
    # The word before the program's arguments is its file, or the module after `-m`.
    program = sys.orig_argv[-len(sys.argv)]
    return os.path.basename(program).removeprefix("-m").rstrip("0123456789.") == "pip"


def _prepare_pip(prefix: str) -> None:
    """Make `prefix` a virtual environment to pip, which then removes nothing that lies outside it."""
    sys.prefix = sys.exec_prefix = prefix
    # Everything goes to the user's own folder as it is.
    if "--user" in sys.argv:
        sys.argv.remove("--user")
    for name, value in _PIP_DEFAULTS.items():
        os.environ.setdefault(name, value)
    _repeat_refusals()
    if os.geteuid() == 0:
        atexit.register(_give_to_user, prefix)


def _give_to_user(prefix: str) -> None:
    """Give what `sudo pip` has installed to the user, whose own pip must be able to change it."""
    owner = os.stat(os.path.dirname(prefix))
    for folder, folders, files in os.walk(prefix):
        for name in (".", *folders, *files):
            os.lchown(os.path.join(folder, name), owner.st_uid, owner.st_gid)


def _repeat_refusals() -> None:
    """Print the proxy's refusals. pip takes any failure of a plain HTTP index for a package that does not exist."""
    from http.client import HTTPResponse

    begin, told = HTTPResponse.begin, set()

    def begin_and_tell(response: HTTPResponse) -> None:
        begin(response)
        if response.getheader("Firecell-Outcome") and response.reason not in told:
            told.add(response.reason)
            print(response.reason, file=sys.stderr, flush=True)

    HTTPResponse.begin = begin_and_tell  # type: ignore[method-assign, assignment]
