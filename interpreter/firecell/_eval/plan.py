"""Which cells a task runs, and in what order."""

from dataclasses import dataclass

from firecell._errors import InvalidRequest
from firecell._eval.document import blank_document
from firecell._eval.inputs import Inputs
from firecell._eval.tasks import Task, listed
from firecell._eval.verdict import CellVerdict
from firecell._sources.notebooks import Json, code_cell, has_code, read_notebook, tags_of

_INJECTED = "injected-parameters"


@dataclass
class Step:
    """A cell with code. `stored` is what it was in the input, if its outputs are to be compared."""

    number: int
    cell: Json
    stored: Json | None
    verdict: CellVerdict

    @property
    def may_raise(self) -> bool:
        return "raises-exception" in tags_of(self.cell)


@dataclass
class Plan:
    """`document` is the executed notebook to be, whose cells the steps fill in."""

    document: Json
    steps: list[Step]
    grading_is_inline: bool

    @classmethod
    def of(cls, task: Task, inputs: Inputs) -> "Plan":
        notebook = read_notebook(inputs.notebook)
        own = list(notebook["cells"])
        graders = read_notebook(inputs.grader)["cells"] if inputs.grader else []
        graders = [*graders, *map(code_cell, listed(task.grading_code))]
        is_graded_from_outside = bool(inputs.grader) or task.grading_code is not None
        if is_graded_from_outside and not any(map(_runs, graders)):
            raise InvalidRequest("the task's grading has no cell to run")
        if not any(map(_runs, own)):
            raise InvalidRequest(f"{inputs.notebook} has no cell to run")
        injected = _inject(own, task.parameters) if task.parameters else None
        document = blank_document(notebook["metadata"], own + graders)

        steps = []
        for number, (source, cell) in enumerate(zip(own + graders, document["cells"], strict=True), 1):
            if has_code(source):
                # A notebook that is graded from outside must not promote its own cells, and so see the grading's data.
                grading = number > len(own) if is_graded_from_outside else "grading" in tags_of(source)
                if grading and "grading" not in tags_of(cell):
                    cell["metadata"]["tags"] = [*tags_of(cell), "grading"]
                is_compared = task.compare and not grading and source is not injected
                verdict = CellVerdict(status="not_run" if _runs(source) else "skipped", grading=grading)
                steps.append(Step(number, cell, source if is_compared else None, verdict))
        plan = cls(document, steps, not is_graded_from_outside and any(step.verdict.grading for step in steps))
        if not plan.waiting(grading=True) and (task.grade_apart or inputs.grading_uploads):
            raise InvalidRequest("the task has settings for grading, and no grading cell to run")
        return plan

    def waiting(self, grading: bool) -> list[Step]:
        return [step for step in self.steps if step.verdict.grading == grading and step.verdict.status == "not_run"]


def parameters_code(parameters: Json) -> str:
    return "".join(["# Parameters\n", *(f"{name} = {value!r}\n" for name, value in parameters.items())])


def _runs(cell: Json) -> bool:
    return has_code(cell) and "skip-execution" not in tags_of(cell)


def _inject(cells: list[Json], parameters: Json) -> Json:
    """As papermill does: in place of an earlier injection, or after the cell tagged `parameters`, or first."""

    def place_of(tag: str) -> int:
        return next((place for place, cell in enumerate(cells) if tag in tags_of(cell)), -1)

    injected = code_cell(parameters_code(parameters), _INJECTED)
    if (earlier := place_of(_INJECTED)) >= 0:
        cells[earlier] = injected
    else:
        cells.insert(place_of("parameters") + 1, injected)
    return injected
