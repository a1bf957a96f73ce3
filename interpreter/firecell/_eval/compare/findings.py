"""What a comparison found, and what it did not look at."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from firecell._eval.compare.tolerances import Tolerances
from firecell._eval.results import Difference, DiffSide
from firecell._eval.tasks import Ignored

MAX_LINES = 40
_MAX_DIFFERENCES = 10
_MAX_CHARS = 300

# A place, the stored value and the new one.
Mismatch = tuple[str, object, object]


@dataclass
class Findings:
    """The outcome of comparing one cell.

    `not_compared` was left out by the user or by the stored notebook. `unchecked` is why the new run cannot pass.
    """

    tolerances: Tolerances
    differences: list[Difference] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)
    unchecked: str | None = None

    def add_difference(self, summary: str, lines: Iterable[str] = (), sides: Iterable[DiffSide] = ()) -> None:
        if len(self.differences) < _MAX_DIFFERENCES:
            shown = [clipped(line) for line in list(lines)[:MAX_LINES]]
            self.differences.append(Difference(summary=clipped(summary), lines=shown, sides=list(sides)))

    def add_mismatches(self, what: str, mismatches: Iterable[Mismatch], sides: Iterable[DiffSide] = ()) -> None:
        """Add one difference for all the mismatches, if there are any. `sides` is read after `mismatches`."""
        rest = iter(mismatches)
        if first := [one for _, one in zip(range(MAX_LINES // 2), rest, strict=False)]:
            place, old, new = first[0]
            more = f", and {count:,} more" if (count := len(first) - 1 + sum(1 for _ in rest)) else ""
            lines = [
                f"{sign}{where}: {_quoted(value)}"
                for where, *values in first
                for sign, value in zip("-+", values, strict=True)
            ]
            self.add_difference(
                f"{what} differs at {place}: {_quoted(new)} where {_quoted(old)} is stored{more}", lines, sides
            )

    def note_not_compared(self, what: str) -> None:
        if what not in self.not_compared:
            self.not_compared.append(what)

    def ignores(self, kind: Ignored) -> bool:
        """Return whether a kind of output is ignored. Ask only where such output is at hand, since that is noted."""
        if is_ignored := kind in self.tolerances.ignore:
            self.note_not_compared(f"what --ignore {kind} leaves out")
        return is_ignored

    def cannot_check(self, why: str) -> None:
        if not self.ignores("missing"):
            self.unchecked = self.unchecked or f"{why}; --ignore missing accepts that"

    def scratch(self) -> "Findings":
        """Make empty findings for a trial comparison, which may be merged or dropped."""
        return Findings(self.tolerances)

    def merge(self, other: "Findings") -> None:
        self.differences += other.differences[: _MAX_DIFFERENCES - len(self.differences)]
        self.unchecked = self.unchecked or other.unchecked
        for what in other.not_compared:
            self.note_not_compared(what)


def _quoted(value: object) -> str:
    return clipped(repr(value), 80)


def clipped(text: str, limit: int = _MAX_CHARS) -> str:
    return (text if len(text) <= limit else f"{text[:limit]}…").encode(errors="replace").decode()
