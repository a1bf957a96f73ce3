"""The results of a task and of each of its cells. Both are stored, so a new field needs a default, or a new FORMAT."""

from typing import Any, Literal

from msgspec import Struct

FORMAT = 1

TaskStatus = Literal["passed", "failed", "error"]
CellStatus = Literal["passed", "failed", "allowed_error", "skipped", "not_run"]
Cause = Literal[
    "exception", "timeout", "crash", "exit", "output_limit", "difference", "grading", "input", "setup", "sandbox"
]


class KeptSandbox(Struct, kw_only=True):
    sandbox_id: str
    kernel_id: str


class Score(Struct, kw_only=True):
    passed: int
    total: int


class TaskResult(Struct, kw_only=True):
    """A line of results.jsonl. `executed` is relative to the output folder."""

    format: int = FORMAT
    id: str
    notebook: str
    status: TaskStatus
    cause: Cause | None = None
    message: str | None = None
    failed_cell: int | None = None
    failed_cell_id: str | None = None
    wall_ms: float = 0
    cpu_ms: float = 0
    peak_memory_bytes: int = 0
    cells: dict[CellStatus, int] = {}
    grading: Score | None = None
    not_compared: list[str] = []
    warnings: list[str] = []
    parameters: dict[str, Any] = {}
    setup: str | None = None
    resumed_after: int | None = None
    executed: str | None = None
    kept: KeptSandbox | None = None
    fingerprint: str | None = None

    def explanation(self) -> str:
        return f"cell {self.failed_cell}: {self.message}" if self.failed_cell else self.message or ""

    def resume_note(self) -> str:
        return f"resumed after cell {self.resumed_after}, from an earlier run's state" if self.resumed_after else ""


class DiffSide(Struct, kw_only=True, omit_defaults=True):
    """One side of a difference, to draw: a MIME bundle, or a heading and rows with the `marks` that differ."""

    bundle: dict[str, Any] = {}
    rows: list[list[str]] = []
    marks: list[tuple[int, int]] = []


class Difference(Struct, kw_only=True, omit_defaults=True):
    """One difference between a stored output and a new one.

    Each of `lines` starts with `-` if it is the stored output's, `+` if it is the new one's, or else a space. `sides`
    are the stored output, the new one, and for pictures where they differ.
    """

    summary: str
    lines: list[str] = []
    sides: list[DiffSide] = []


class CellResult(Struct, kw_only=True, omit_defaults=True):
    """A code cell's `firecell` metadata. `unchecked` is why it could not be compared; `is_cut`, that output is lost."""

    status: CellStatus
    grading: bool = False
    setup: bool = False
    from_earlier_run: bool = False
    wall_ms: float | None = None
    message: str | None = None
    differences: list[Difference] = []
    not_compared: list[str] = []
    unchecked: str | None = None
    is_cut: bool = False


class _CellMetadata(Struct):
    firecell: CellResult | None = None


class ExecutedCell(Struct):
    """A cell of an executed notebook, as the reports read it back."""

    cell_type: str
    source: str
    metadata: _CellMetadata
    outputs: list[dict[str, Any]] = []

    @property
    def result(self) -> CellResult | None:
        return self.metadata.firecell
