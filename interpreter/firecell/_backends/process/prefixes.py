"""Which entries of an installation's folders programs need.

A virtual environment can be made in a project's own folder, and people keep all sorts of things in /usr/local. So an
entry is needed only if an installer lists it, or if its name is one that installers use.
"""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

LOCAL = "/usr/local"
CODE_FOLDERS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include")

_PYTHON = r"(python|pypy)[\d.]+[a-z]?"
_LIBRARIES = rf"{_PYTHON}|.+\.so(\.[\w.]+)?|lib.+\.a|(tcl|tk|itcl|tdbc\w*|thread|Tix)[\d.]+|ossl-modules|pkgconfig"
_OF_PYTHON = {
    "bin": r"(python|pypy|pip|pydoc|idle)([\d.]+t?)?(-config)?",
    "lib": _LIBRARIES,
    "include": _PYTHON,
}
_OF_OTHER_PROGRAMS = {
    "lib": r"node_modules|R|ruby|perl\d*|site_perl|lua|php|julia|gcc|cmake|locale|\w+-linux-\w+",
    "include": r"[^.]+(\.(h|hh|hpp|hxx))?",
    "share": (
        r"ca-certificates|cmake.*|fonts|gdal|jupyter|locale|lua|man|mime|nltk_data|perl\d*|pkgconfig|proj|terminfo"
        r"|tessdata|texmf|zoneinfo"
    ),
}
# People add their keys to these.
_ACTIVATION = re.compile(r"(post|pre)?(de)?activate([._].*)?", re.IGNORECASE)
_IN_A_RECORD = re.compile(rb'^"?(\.\./[^,"\r\n]+)', re.MULTILINE)
_IN_CONDAS_LIST = re.compile(rb'"((?:s?bin|lib\w*|include|share)/[^/"]+)')


def needed(prefix: str, package_folders: Iterable[str]) -> dict[str, list[str]]:
    """Return, for each folder of the prefix that a sandbox sees, the names that it sees in it."""
    listed = _listed(real := os.path.realpath(prefix), package_folders)
    has_share = real == os.path.realpath(LOCAL) or os.path.isdir(f"{real}/conda-meta")
    folders = [one for one in (*CODE_FOLDERS, *["share"] * has_share) if os.path.isdir(f"{real}/{one}")]
    return {folder: _needed_in(real, folder, listed) for folder in folders}


def _needed_in(real: str, folder: str, listed: set[str]) -> list[str]:
    kind = {"sbin": "bin", "lib32": "lib", "lib64": "lib"}.get(folder, folder)
    is_local = real == os.path.realpath(LOCAL)
    usual = re.compile("|".join([_OF_PYTHON.get(kind, ""), _OF_OTHER_PROGRAMS.get(kind, "") if is_local else ""]))
    programs = {*names_in(f"{real}/bin"), *names_in(f"{real}/sbin")} if is_local else set()

    def is_needed(name: str) -> bool:
        if _ACTIVATION.fullmatch(name):
            return False
        if os.path.join(os.path.realpath(f"{real}/{folder}"), name) in listed or usual.fullmatch(name):
            return True
        if not is_local or name.startswith("."):
            return False
        path = f"{real}/{folder}/{name}"
        is_program = kind in ("bin", "libexec") and os.path.isfile(path) and os.stat(path).st_mode & 0o001
        # A program keeps its parts in folders of its own name.
        return bool(is_program) or (name in programs and os.path.isdir(path))

    return [name for name in names_in(f"{real}/{folder}") if is_needed(name)]


def _listed(prefix: str, package_folders: Iterable[str]) -> set[str]:
    """Return the entries of the prefix's folders under which an installer has put something."""
    paths = {os.path.realpath(folder) for folder in package_folders}
    for folder in [one for one in paths if one.startswith(f"{prefix}/")]:
        paths.update(os.path.normpath(f"{folder}/{one}") for one in _found(_IN_A_RECORD, folder, "*.dist-info/RECORD"))
    paths.update(f"{prefix}/{one}" for one in _found(_IN_CONDAS_LIST, prefix, "conda-meta/*.json"))
    inside = (path.removeprefix(f"{prefix}/").split("/") for path in paths if path.startswith(f"{prefix}/"))
    return {os.path.join(prefix, *names[:2]) for names in inside}


def _found(pattern: re.Pattern[bytes], folder: str, files: str) -> Iterable[str]:
    found: set[bytes] = set()
    for file in Path(folder).glob(files):
        with contextlib.suppress(OSError):
            found.update(pattern.findall(file.read_bytes()))
    return map(os.fsdecode, found)


def names_in(folder: str) -> list[str]:
    with contextlib.suppress(OSError):
        return sorted(os.listdir(folder))
    return []
