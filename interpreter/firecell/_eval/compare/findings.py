"""What a comparison found, and what it could not look at."""

from dataclasses import dataclass, field

from firecell._eval.verdict import Difference

MAX_LINES = 40
_MAX_DIFFERENCES = 10
_MAX_CHARS = 300


@dataclass
class Findings:
    differences: list[Difference] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)
    stored_pictures: list[dict[str, str]] = field(default_factory=list)

    def differ(self, summary: str, lines: list[str] | None = None) -> None:
        if len(self.differences) < _MAX_DIFFERENCES:
            shown = [_clipped(line) for line in (lines or [])[:MAX_LINES]]
            self.differences.append(Difference(summary=_clipped(summary), lines=shown))

    def differ_in_values(self, what: str, mismatches: list[tuple[str, object, object]]) -> None:
        """Each mismatch is a place, the stored value and the new one."""
        if mismatches:
            place, old, new = mismatches[0]
            more = f", and {len(mismatches) - 1:,} more" if len(mismatches) > 1 else ""
            lines = [
                f"{sign}{where}: {_quoted(value)}"
                for where, *values in mismatches[:MAX_LINES]
                for sign, value in zip("-+", values, strict=True)
            ]
            self.differ(f"{what} differs at {place}: {_quoted(new)} where {_quoted(old)} is stored{more}", lines)

    def note(self, what: str) -> None:
        if what not in self.not_compared:
            self.not_compared.append(what)


def _quoted(value: object) -> str:
    return _clipped(repr(value), 80)


def _clipped(text: str, limit: int = _MAX_CHARS) -> str:
    return (text if len(text) <= limit else f"{text[:limit]}…").encode(errors="replace").decode()
