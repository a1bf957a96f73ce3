"""`[hooks]`: the programs and services that rule on code before it runs, and on its output afterwards."""

import re
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from msgspec import Meta

from firecell._config.section import Section

Kind = Literal["cell", "command", "terminal", "input", "completion", "inspection"]
Channel = Literal["comms", "debugger", "ports", "startup", "stdin", "terminals"]

# A command can do all that a cell can, so a hook that was set up for cells is not passed by one.
_COVERED_BY = {"command": ("command", "cell"), "terminal": ("terminal", "command", "cell")}

_Seconds = Annotated[float, Meta(gt=0, le=86_400)]
_Argument = Annotated[str, Meta(pattern=r"^[^\x00]*$")]


class Hook(Section, kw_only=True, frozen=True):
    """A command or URL that is consulted. Without `kinds` it covers every kind, those of later releases too."""

    command: Annotated[list[_Argument], Meta(min_length=1)] | None = None
    cwd: Path | None = None
    url: str | None = None
    token: str | None = None
    timeout_s: _Seconds = 10
    kinds: Annotated[list[Kind], Meta(min_length=1)] | None = None

    def __post_init__(self) -> None:
        if (self.command is None) == (self.url is None):
            raise ValueError("a hook has either a `command` or a `url`")
        if self.url is None and self.token is not None:
            raise ValueError("`token` is only for a `url`")
        if self.url is not None and self.cwd:
            raise ValueError("`cwd` is only for a `command`")
        if self.token is not None and not re.fullmatch("[!-~]+", self.token):
            raise ValueError("`token` must be printable ASCII without spaces, because it travels in a header")
        if self.url is not None and not (self.url.startswith(("http://", "https://")) and urlsplit(self.url).hostname):
            raise ValueError("`url` starts with http:// or https:// and a host")

    def covers(self, kind: str, is_after: bool) -> bool:
        """Return whether the hook applies to `kind`. No after-hook covers a terminal, whose output cannot wait."""
        if is_after and kind == "terminal":
            return False
        return self.kinds is None or any(one in self.kinds for one in _COVERED_BY.get(kind, (kind,)))


class HooksConfig(Section, kw_only=True, frozen=True):
    before: tuple[Hook, ...] = ()
    after: tuple[Hook, ...] = ()
    approval_timeout_s: _Seconds = 300
    allow_uninspected: tuple[Channel, ...] = ()

    def refuses(self, channel: Channel) -> bool:
        return bool(self.before or self.after) and channel not in self.allow_uninspected

    def tokens(self) -> list[str]:
        return [hook.token for hook in (*self.before, *self.after) if hook.token]
