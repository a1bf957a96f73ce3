"""Python packages that are installed into one sandbox."""

import shlex
from typing import Annotated

from msgspec import Meta, Struct

from firecell._models.executions import Timeout

# They reach the shell as one argument, of which Linux takes 128 KiB.
_MAX_BYTES = 120_000

_Requirement = Annotated[
    str, Meta(max_length=2000, description="As pip takes it, such as `humanize>=4`, a URL, or a file in the sandbox.")
]


class InstallRequest(Struct, kw_only=True, forbid_unknown_fields=True):
    requirements: Annotated[list[_Requirement], Meta(min_length=1, max_length=1000)]
    upgrade: Annotated[bool, Meta(description="Replace a version that is there with the newest that fits.")] = False
    index_url: Annotated[str, Meta(max_length=2000, description="In place of PyPI.")] | None = None
    timeout: Timeout | None = None

    def __post_init__(self) -> None:
        # They may be the lines of a file.
        lines = (text.removeprefix("\ufeff").split(" #")[0].strip() for text in self.requirements)
        self.requirements = [line for line in lines if line and not line.startswith("#")]
        if not self.requirements:
            raise ValueError("`requirements` names no package")
        if option := next((text for text in self.requirements if text.startswith("-")), None):
            raise ValueError(f"{option[:100]!r} is an option, and not a requirement; for options, use %pip in a cell")
        if self.index_url is not None and not self.index_url.startswith(("http://", "https://")):
            raise ValueError("`index_url` starts with http:// or https://")
        for text in (*self.requirements, self.index_url or ""):
            # IPython would expand these even within quotes.
            if not text.isprintable() or {*text} & {*"${}"}:
                raise ValueError(f"{text[:100]!r} has a control character, $ or a brace; in a URL, percent-encode it")
        if len(shlex.join([*self.requirements, self.index_url or ""]).encode()) > _MAX_BYTES:
            raise ValueError(f"`requirements` are over {_MAX_BYTES:,} bytes; upload them, and use %pip install -r")


class Installation(Struct, kw_only=True):
    """The outcome of an install. `installed` has the version of each package that was added or replaced.

    `warnings` name those that cells do not get yet, because the kernel has already imported another version.
    """

    execution_id: str
    installed: dict[str, str]
    warnings: list[str]
    output: str
