"""Which cells a task runs, and in what order."""

from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import replace

from firecell._errors import InvalidRequest
from firecell._eval.document import blank_document
from firecell._eval.inputs import TaskInputs
from firecell._eval.markers import markers_of
from firecell._eval.results import CellResult, CellStatus
from firecell._eval.tasks import Task, as_list
from firecell._sources.notebooks import Json, code_cell, has_code, read_notebook, tags_of
from firecell_guest._wire.messages import script_cell

_INJECTED = "injected-parameters"
_INJECTED_SETUP = "injected-setup"
_SCRIPT = "is_script"


class FinishedCell(Struct, kw_only=True):
    """A step's outputs and result, for a task that starts from the state after it."""

    execution_count: int | None
    outputs: list[Json]
    result: CellResult = field(name="verdict")
    listed_all_files: bool


@dataclass
class PlanStep:
    """A cell with code. `stored` is what it was in the input, if its outputs are to be compared."""

    number: int
    cell: Json
    stored: Json | None
    result: CellResult
    is_script: bool = False
    listed_all_files: bool = True

    @property
    def may_raise(self) -> bool:
        return markers_of(self.cell).may_raise

    def as_sent(self, code: str) -> str:
        """Prepare code for the kernel. IPython would strip the `>>>` of a doctest, as it does in a notebook."""
        is_as_written = self.is_script or (
            self.result.grading and ">>>" in code and not code.lstrip().startswith(">>>")
        )
        return script_cell(None, code) if is_as_written else code

    def fingerprint_parts(self) -> list[object]:
        """List all that decides how the step runs and whether it passes."""
        stored = self.stored and [self.stored.get("outputs"), self.stored.get("execution_count") is None]
        return [self.cell["source"], sorted(tags_of(self.cell)), self.result.setup, stored]

    def snapshot(self) -> FinishedCell:
        return FinishedCell(
            execution_count=self.cell["execution_count"],
            outputs=self.cell["outputs"],
            result=self.result,
            listed_all_files=self.listed_all_files,
        )

    def restore(self, done: FinishedCell) -> None:
        self.cell["execution_count"], self.cell["outputs"] = done.execution_count, done.outputs
        self.result, self.listed_all_files = replace(done.result), done.listed_all_files


@dataclass
class TaskPlan:
    """A task's steps. `document` becomes the executed notebook, whose cells the steps fill in."""

    document: Json
    steps: list[PlanStep]
    grading_is_inline: bool

    @classmethod
    def of(cls, task: Task, inputs: TaskInputs, setup: list[Json]) -> "TaskPlan":
        notebook = _read(inputs.notebook)
        # An executed notebook has the set-up that it ran with.
        own = [cell for cell in notebook["cells"] if not (setup and _INJECTED_SETUP in tags_of(cell))]
        graders = _read(inputs.grader)["cells"] if inputs.grader else []
        graders = [*graders, *map(code_cell, as_list(task.grading_code))]
        is_graded_from_outside = bool(inputs.grader) or task.grading_code is not None
        if is_graded_from_outside and not any(map(_runs, graders)):
            raise InvalidRequest("the task's grading has no cell to run")
        if not any(map(_runs, own)):
            raise InvalidRequest(f"{inputs.notebook} has no cell to run")
        injected = _inject(own, task.parameters) if task.parameters else None
        cells = setup + own + graders
        document = blank_document(notebook["metadata"], cells)

        steps = []
        for number, (source, cell) in enumerate(zip(cells, document["cells"], strict=True), 1):
            if has_code(source):
                # A notebook that is graded from outside must not promote its own cells, and so see the grading's data.
                grading = number > len(setup + own) if is_graded_from_outside else "grading" in tags_of(source)
                if grading and "grading" not in tags_of(cell):
                    cell["metadata"]["tags"] = [*tags_of(cell), "grading"]
                is_setup = number <= len(setup)
                is_compared = task.compare and not (grading or is_setup) and source is not injected
                result = CellResult(status=_first_status(source), grading=grading, setup=is_setup)
                steps.append(PlanStep(number, cell, source if is_compared else None, result, _SCRIPT in source))
        plan = cls(document, steps, not is_graded_from_outside and any(step.result.grading for step in steps))
        if plan.grading_is_inline and not plan.waiting(grading=True):
            raise InvalidRequest("every grading cell is skipped, so nothing would be checked")
        if not plan.waiting(grading=True) and (task.grade_apart or inputs.grading_uploads):
            raise InvalidRequest("the task has settings for grading, and no grading cell to run")
        return plan

    @classmethod
    def of_setup(cls, setup: list[Json]) -> "TaskPlan":
        """Plan a set-up alone. Its steps are the first of each plan that has this set-up."""
        document = blank_document({}, setup)
        steps = [
            PlanStep(number, cell, None, CellResult(status=_first_status(source), setup=True), _SCRIPT in source)
            for number, (source, cell) in enumerate(zip(setup, document["cells"], strict=True), 1)
            if has_code(source)
        ]
        return cls(document, steps, grading_is_inline=False)

    @property
    def before_grading(self) -> list[PlanStep]:
        return [step for step in self.steps if not step.result.grading]

    def waiting(self, grading: bool) -> list[PlanStep]:
        return [step for step in self.steps if step.result.grading == grading and step.result.status == "not_run"]


def read_setup(path: Path) -> list[Json]:
    cells = _read(path)["cells"]
    if not any(map(_runs, cells)):
        raise InvalidRequest(f"the set-up {path} has no cell to run")
    if any("grading" in tags_of(cell) for cell in cells):
        raise InvalidRequest(f"the set-up {path} has a cell tagged grading, which the notebook could read")
    # Without ids, so that the notebook's cells keep theirs.
    return [
        cell | {"id": None, "metadata": cell["metadata"] | {"tags": [*tags_of(cell), _INJECTED_SETUP]}}
        for cell in cells
    ]


def parameters_code(parameters: Json) -> str:
    return "".join(["# Parameters\n", *(f"{name} = {value!r}\n" for name, value in parameters.items())])


def _read(path: Path) -> Json:
    notebook = read_notebook(path)
    if path.suffix.lower() == ".py":
        notebook["cells"][0][_SCRIPT] = True
    return notebook


def _first_status(cell: Json) -> CellStatus:
    return "not_run" if _runs(cell) else "skipped"


def _runs(cell: Json) -> bool:
    return has_code(cell) and not markers_of(cell).skip


def _inject(cells: list[Json], parameters: Json) -> Json:
    """Add the parameters where papermill would: over an earlier injection, after the `parameters` cell, or first."""

    def place_of(tag: str) -> int:
        return next((place for place, cell in enumerate(cells) if tag in tags_of(cell)), -1)

    injected = code_cell(parameters_code(parameters), _INJECTED)
    if (earlier := place_of(_INJECTED)) >= 0:
        cells[earlier] = injected
    else:
        cells.insert(place_of("parameters") + 1, injected)
    return injected
