"""Contexts: the kernels of one sandbox, which share its files and nothing else."""

import posixpath
from typing import Annotated, Literal

from msgspec import Meta, Struct

MAX_CONTEXTS = 16
HOME = "/home/user"
# A language's default context has the language's name as its id.
MAIN_CONTEXT = "python"
LANGUAGES = ("python", "bash", "r", "javascript", "typescript")

_ALIASES = {"js": "javascript", "ts": "typescript"}

Language = Literal["python", "bash", "r", "javascript", "typescript", "js", "ts"]
ContextId = Annotated[str, Meta(min_length=1, max_length=64)]
_Folder = Annotated[
    str, Meta(pattern=r"^[^\x00]+$", max_length=1000, description="From the home, or absolute. It is made if missing.")
]


class ContextRequest(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    language: Language | None = None
    cwd: _Folder | None = None


class ContextInfo(Struct, kw_only=True):
    """The description of a context.

    `cwd` is where its kernel starts. `is_default` marks the one that `language` picks, whose `id` is that name.
    """

    id: str
    language: str
    cwd: str
    is_default: bool


def canonical_language(language: str | None) -> str:
    return _ALIASES.get(language, language) if language else MAIN_CONTEXT


def absolute_folder(cwd: str | None) -> str:
    return posixpath.normpath(posixpath.join(HOME, cwd or ""))
