"""Recipes: those that ship with firecell, and users' own, each with the chain that it extends."""

import hashlib
import posixpath
import re
import textwrap
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct

import firecell_guest
from firecell._errors import InvalidRequest
from firecell._models.names import DEFAULT_IMAGE, IMAGE_NAME

FOLDER = Path(firecell_guest.__file__).resolve().parent / "recipes"
DEFAULT_NAME = DEFAULT_IMAGE
# firecell's own, or set anew in each sandbox.
RESERVED_VARIABLES = ("HOME", "USER", "LOGNAME", "HOSTNAME", "http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")
VARIABLE_NAME = r"\A[A-Za-z_][A-Za-z0-9_]*\Z"

# What a step of a build writes here stays out of the image.
SCRATCH = ("/tmp", "/root", "/var/cache/apt", "/var/lib/apt/lists", "/var/log")

_MAX_BYTES = 2**16
_MAX_CHAIN = 8
_SEARCH_PATHS = ("PATH", "PYTHONPATH")
_DEFAULTS_FILES = ("default.toml", "boot-files.sh", "initramfs-init.sh")
# A sandbox mounts its own over each.
_COVERED = ("/home/user", "/tmp", "/var/tmp", "/var/cache", "/dev", "/proc", "/sys", "/run", "/data", "/opt/firecell")
_APT_PACKAGE = re.compile(r"[a-z0-9][a-z0-9+.-]+(=[\w.+:~*-]+)?")
_PIP_REQUIREMENT = re.compile(r"[A-Za-z0-9][ -~]*")

_Text = Annotated[str, Meta(pattern=r"\A[^\x00]*\Z")]
_Path = Annotated[str, Meta(pattern=r"\A[^\x00]+\Z", max_length=1024)]

# Where the recipe of an image that was built under this name is.
RecipeLookup = Callable[[str], Path | None]


class DefaultRecipe(Struct, forbid_unknown_fields=True):
    suite: str
    kernel: str
    apt: list[str]
    pip: list[str]


class Recipe(Struct, kw_only=True, forbid_unknown_fields=True):
    extends: _Path | None = None
    base: _Path | None = None
    apt: list[str] = []
    pip: list[str] = []
    files: dict[_Path, _Path] = {}
    run: Annotated[list[_Text], Meta(max_length=8)] = []
    env: dict[str, _Text] = {}
    warm_up: str = ""

    def __post_init__(self) -> None:
        if self.extends and self.base:
            raise ValueError("it has both `extends` and `base`, and can start from only one")
        for key, pattern in (("apt", _APT_PACKAGE), ("pip", _PIP_REQUIREMENT)):
            if invalid := [one for one in getattr(self, key) if not pattern.fullmatch(one)]:
                raise ValueError(f"`{key}` has {invalid[0]!r}, which names no package")
        for name in self.env:
            if name in RESERVED_VARIABLES or not re.match(VARIABLE_NAME, name):
                raise ValueError(f"`env` cannot set {name!r}")
        self.files = {_destination(destination): source for destination, source in self.files.items()}
        self.warm_up = textwrap.dedent(self.warm_up).strip()


class RecipeFile(NamedTuple):
    name: str
    path: Path
    recipe: Recipe

    def beside(self, path: str) -> Path:
        return self.path.parent / path


def load() -> DefaultRecipe:
    return msgspec.toml.decode((FOLDER / f"{DEFAULT_NAME}.toml").read_bytes(), type=DefaultRecipe)


def digest() -> str:
    """Hash the default image's recipe."""
    return hashlib.sha256(b"\0".join((FOLDER / name).read_bytes() for name in _DEFAULTS_FILES)).hexdigest()


def shipped() -> list[str]:
    return sorted(file.stem for file in FOLDER.glob("*.toml"))


def is_path(reference: str) -> bool:
    return "/" in reference or reference.lower().endswith(".toml")


def check_name(name: str) -> str:
    if not re.match(IMAGE_NAME, name):
        rule = "up to 63 lower-case letters, digits, dots, dashes and underscores"
        raise InvalidRequest(f"{name!r} cannot name an image, which takes {rule}; choose one with --name")
    return name


def locate(reference: str, folder: Path, lookup: RecipeLookup) -> Path:
    if is_path(reference):
        return (folder / reference).resolve()
    if found := FOLDER / f"{reference}.toml" if reference in shipped() else lookup(reference):
        return found
    raise InvalidRequest(f"there is no recipe named {reference!r}; give a .toml file, or one of {', '.join(shipped())}")


def chain(path: Path, lookup: RecipeLookup) -> list[RecipeFile]:
    """Return the recipe and those that it extends, the oldest first. The default recipe is not among them."""
    sources: list[RecipeFile] = []
    while path != FOLDER / f"{DEFAULT_NAME}.toml":
        if path in [one.path for one in sources]:
            raise InvalidRequest(f"the recipe {path} extends itself")
        if len(sources) == _MAX_CHAIN:
            raise InvalidRequest(f"the recipe {sources[-1].path} is a chain of more than {_MAX_CHAIN}")
        sources.insert(0, RecipeFile(path.stem, path, recipe := read(path)))
        if recipe.base:
            break
        path = locate(recipe.extends or DEFAULT_NAME, path.parent, lookup)
    return sources


def read(path: Path) -> Recipe:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InvalidRequest(f"cannot read the recipe {path}: {error.strerror}") from None
    try:
        if len(content) > _MAX_BYTES:
            raise ValueError(f"it has more than {_MAX_BYTES // 1024} KiB")
        return msgspec.convert(tomllib.loads(content.decode("utf-8-sig")), Recipe)
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"the recipe {path} must be saved as UTF-8: {error}") from None
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise InvalidRequest(f"the recipe {path} is not valid: {error}") from None


def merge_env(*sets: Mapping[str, str]) -> dict[str, str]:
    """Merge sets of variables. A later value replaces an earlier one, but a later search path goes in front of it."""
    merged: dict[str, str] = {}
    for variables in sets:
        for name, value in variables.items():
            if name in _SEARCH_PATHS:
                entries = dict.fromkeys(f"{value}:{merged.get(name, '')}".split(":"))
                value = ":".join(entry for entry in entries if entry.startswith("/"))
            merged[name] = value
    return merged


def _destination(destination: str) -> str:
    normal = posixpath.normpath("/" + destination.lstrip("/"))
    if not destination.startswith("/") or normal == "/":
        raise ValueError(f"`files` has {destination!r} for a place in the image, which must be a path such as /opt/app")
    for folder in (*_COVERED, *SCRATCH):
        if f"{normal}/".startswith(f"{folder}/"):
            why = f"each sandbox has a {folder} of its own" if folder in _COVERED else f"a build keeps no {folder}"
            raise ValueError(f"`files` has {destination!r}, but {why}; try /opt or /srv")
    return normal
