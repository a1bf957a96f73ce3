"""The everyday set-ups in tests/corpus/idioms, and the cells that probe and disturb many of them at once."""

import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

_MARK = "\x1e"
_PROBE = """\
for _stream in ("stdout", "stderr"):
    print({heading!r}, file=getattr(__import__("sys"), _stream))
try:
    print(repr(({probe})))
except Exception as _failure:
    print("raised", repr(_failure))
"""


@dataclass(frozen=True)
class Idiom:
    """A cell that sets something up, an expression that looks at it, and code that changes that expression's value.

    A probe may use up what it reads, but no idiom may depend on another's probe. `kind` is the name of its file, which
    says what must keep it. A loss names it if it has one of the words in `named`. One that `is_heavy` imports a large
    library, and one that `is_last` could spoil the set-ups after it.
    """

    name: str
    kind: str
    setup: str = field(repr=False)
    probe: str = field(repr=False)
    disturb: str = field(repr=False)
    named: list[str] = field(default_factory=list, hash=False)
    is_heavy: bool = False
    is_last: bool = False

    def is_named_in(self, loss):
        return any(re.search(rf"\b{re.escape(word)}\b", loss) for word in self.named)


IDIOMS = [
    Idiom(name, path.stem, **fields)
    for path in sorted(Path(__file__).parents[1].glob("corpus/idioms/*.toml"))
    for name, fields in tomllib.loads(path.read_text()).items()
]


def probing(idioms):
    return "\n".join(["pass", *(_PROBE.format(heading=f"{_MARK}{one.name}", probe=one.probe) for one in idioms)])


def disturbing(idioms):
    return "\n".join(["pass", *(one.disturb for one in idioms), ""])


def answers_in(run):
    """Return, by each idiom's name, all that its probe printed on either stream."""
    assert run.status == "ok", run.error
    out, err = (dict(part.split("\n", 1) for part in text.split(_MARK)[1:]) for text in (run.stdout, run.stderr))
    return {name: out[name] + err[name] for name in out}
