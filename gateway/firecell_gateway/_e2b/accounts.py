"""The account that a request into a sandbox names: `user`, or `root` in a sandbox that has it."""

import posixpath

from firecell._errors import InvalidRequest
from firecell._models.contexts import HOME
from firecell._sandbox.sandbox import LiveSandbox
from firecell_gateway._e2b.options import refuse_if

_HOMES = {"user": HOME, "root": "/root"}


class Account:
    def __init__(self, sandbox: LiveSandbox, name: str | None) -> None:
        self.sandbox = sandbox
        self.name = name = name or "user"
        refuse_if(name not in _HOMES, f"the user {name[:100]!r}", "name `user` or `root`")
        if name == "root" and not sandbox.stored().shape.root:
            raise InvalidRequest("this sandbox has no root; the operator's `e2b.root` gives new ones the user 'root'")
        self.files = sandbox.roots_files if name == "root" else sandbox.files

    def absolute(self, path: str) -> str:
        home = _HOMES[self.name]
        expanded = home + path[1:] if f"{path}/".startswith("~/") else path
        return "/" + posixpath.normpath(posixpath.join(home, expanded)).lstrip("/")
