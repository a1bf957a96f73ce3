"""What an `StoredOutput` widget catches. Jupyter keeps that in the widget, and firecell among the cell's outputs."""

import contextlib
import re
from collections import deque
from collections.abc import Callable
from functools import partial

import msgspec

from firecell._eval.compare.findings import Findings
from firecell._eval.compare.stored import StoredOutput, read_outputs, stream_of, with_stream
from firecell._eval.compare.text import lines_of
from firecell._eval.outputs import estimated_bytes
from firecell._sources.notebooks import Json

WIDGET_MIME = "application/vnd.jupyter.widget-view+json"

_SizedOutput = tuple[StoredOutput, int]

_STATE_MIME = "application/vnd.jupyter.widget-state+json"
_CATCHING_WIDGET = re.compile(r"\b(?:interactive|Output)\(")
_MAY_WRITE_TO_ONE = re.compile(r"^\s*with [\w.]+:|\.capture\b|\.value *=[^=]|\binteract", re.MULTILINE)
_MAY_CLEAR_ONE = re.compile(r"\bclear_output\b|\.value *=[^=]")
# Outputs are matched in pairs. These bound that work for a notebook; past them, an output counts as a difference.
_MATCHING_BYTES = 256 * 2**20
_PAIR_BYTES = 10_000


class StoredWidgets:
    def __init__(self, metadata: Json, cells: list[Json]) -> None:
        """`metadata` is the notebook's, which has the widgets' state only if that was saved."""
        self._has_any = any(map(_shows_one, cells))
        self._caught: list[StoredOutput] = []
        self._lines: dict[str, set[str]] = {}
        self._budget_bytes = _MATCHING_BYTES
        last = max((place for place, cell in enumerate(cells) if _MAY_CLEAR_ONE.search(cell["source"])), default=0)
        # The state is that of the notebook's end.
        self._cleared_since = {id(cell) for cell in cells[:last]}
        with contextlib.suppress(AttributeError, LookupError, TypeError, msgspec.ValidationError):
            models = metadata["widgets"][_STATE_MIME]["state"].values()
            self._caught = read_outputs([one for model in models for one in model["state"].get("outputs", ())])
        self._displays = deque((one, estimated_bytes(one.data)) for one in self._caught if one.data)

    def may_have_caught(self, cell: Json) -> bool:
        may_write = self._caught or _MAY_WRITE_TO_ONE.search(cell["source"])
        return "firecell" not in cell["metadata"] and (_shows_one(cell) or bool(self._has_any and may_write))

    def without_caught(
        self,
        cell: Json,
        old: list[StoredOutput],
        new: list[StoredOutput],
        same: Callable[[StoredOutput, StoredOutput], bool],
        findings: Findings,
    ) -> list[StoredOutput]:
        """Drop the new outputs that are not stored in the cell and that the widgets have, or may have had."""
        known = [] if id(cell) in self._cleared_since else self._caught
        if not known:
            findings.note_not_compared("what a widget may have caught, which the notebook does not store")
        stored = [(one, estimated_bytes(one.data)) for one in old if one.data]
        kept = []
        for output in new:
            matches = partial(self._matches, same, output, estimated_bytes(output.data))
            if output.data and stored and matches(stored[0]):
                kept.append(output)
                del stored[0]
            elif not output.data or (known and not self._has_caught(matches)):
                kept.append(output)
        for name in ("stdout", "stderr"):
            masked = findings.tolerances.masked
            own = {masked(line) for line in lines_of(stream_of(old, name))}
            if known and name not in self._lines:
                self._lines[name] = {masked(line) for one in known for line in lines_of(stream_of([one], name))}
            lines = [
                line
                for line in lines_of(stream_of(new, name))
                if masked(line) in own or (known and masked(line) not in self._lines[name])
            ]
            kept = with_stream(kept, name, "\n".join(lines))
        return kept

    def _has_caught(self, matches: Callable[[_SizedOutput], bool]) -> bool:
        """Search the widgets' outputs, starting after the last match, since outputs mostly come in order."""
        for _ in range(len(self._displays)):
            if self._budget_bytes < 0:
                break
            self._displays.rotate(-1)
            if matches(self._displays[-1]):
                return True
        return False

    def _matches(
        self, same: Callable[[StoredOutput, StoredOutput], bool], new: StoredOutput, size: int, old: _SizedOutput
    ) -> bool:
        self._budget_bytes -= _PAIR_BYTES + size + old[1]
        return self._budget_bytes >= 0 and same(old[0], new)


def description_of(widget: StoredOutput) -> str:
    """Return a widget's repr, up to any `StoredOutput`, whose own depends on what the front end has sent back."""
    return str(widget.data.get("text/plain", "")).partition("Output(")[0]


def _shows_one(cell: Json) -> bool:
    with contextlib.suppress(msgspec.ValidationError, UnicodeError):
        outputs = read_outputs(cell.get("outputs"))
        return any(WIDGET_MIME in one.data and _CATCHING_WIDGET.search(one.first_line) for one in outputs)
    return False
