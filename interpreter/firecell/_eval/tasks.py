"""A task is one notebook with its settings. A task list has one on each line, as JSON."""

import json
import keyword
import os
import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from firecell._errors import InvalidRequest
from firecell._models.executions import DEFAULT_TIMEOUT_S
from firecell._models.names import ImageName, SourceNames
from firecell._models.sandboxes import RequestedLimits
from firecell._sources.notebooks import check_nesting

MAX_LIST_BYTES = 256 * 2**20
_MAX_PARAMETER_LEVELS = 100

_Path = Annotated[str, Meta(min_length=1, pattern=r"^[^\x00]*$")]
_Seconds = Annotated[float, Meta(gt=0, le=86_400)]
_Fraction = Annotated[float, Meta(ge=0, lt=1)]
Ignored = Literal["durations", "missing", "pictures", "stderr", "styling", "unmarked", "widgets"]


class TaskSettings(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """The settings of a task. Null leaves a setting to the command line, or else to its default."""

    setup: _Path | None = None
    parameters: dict[str, Any] | None = None
    upload: list[_Path] | _Path | None = None
    grading: _Path | None = None
    grading_code: list[str] | str | None = None
    grading_upload: list[_Path] | _Path | None = None
    grade_apart: bool | None = None
    timeout: _Seconds | None = None
    notebook_timeout: _Seconds | None = None
    limits: RequestedLimits | None = None
    image: ImageName | None = None
    data: SourceNames | None = None
    allow_errors: bool | None = None
    compare: bool | None = None
    tolerance: _Fraction | None = None
    abs_tolerance: Annotated[float, Meta(ge=0, le=1e300)] | None = None
    picture_tolerance: _Fraction | None = None
    ignore: list[Ignored] | None = None
    mask: list[str] | str | None = None

    def __post_init__(self) -> None:
        check_nesting(self.parameters, _MAX_PARAMETER_LEVELS)
        for name in self.parameters or ():
            if not name.isidentifier() or keyword.iskeyword(name):
                raise ValueError(f"the parameter {name[:100]!r} is not a name that Python allows for a variable")
        for pattern in as_list(self.mask):
            try:
                re.compile(pattern)
            except (re.error, OverflowError) as error:
                raise ValueError(f"the mask {pattern[:100]!r} is not a regular expression: {error}") from None


class Task(TaskSettings, kw_only=True, frozen=True):
    notebook: _Path
    id: Annotated[str, Meta(min_length=1, max_length=1000)] | int | None = None

    @property
    def name(self) -> str:
        return self.notebook if self.id is None else str(self.id)

    @property
    def cell_timeout_s(self) -> float:
        return self.timeout or DEFAULT_TIMEOUT_S


def as_list(value: list[str] | str | None) -> list[str]:
    return [value] if isinstance(value, str) else value or []


def with_defaults(task: Task, defaults: TaskSettings) -> Task:
    """Fill in a task's unset settings from the command line's. Parameters, limits and uploads are merged."""
    unset = {name: value for name, value in asdict(defaults).items() if getattr(task, name) is None}
    limits = {**_given(defaults.limits), **_given(task.limits)}
    return replace(
        replace(task, **unset),
        parameters=(defaults.parameters or {}) | (task.parameters or {}),
        upload=as_list(defaults.upload) + as_list(task.upload),
        grading_upload=as_list(defaults.grading_upload) + as_list(task.grading_upload),
        limits=RequestedLimits(**limits) if limits else None,
    )


def check_keys(text: str) -> None:
    """Refuse JSON that repeats a key, of which a reader would keep only the last."""

    def check(pairs: list[tuple[str, object]]) -> None:
        if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise ValueError(f"the key {repeated[0][:100]!r} is repeated")

    json.loads(text, object_pairs_hook=check, parse_int=str)


def read_task_list(path: Path) -> list[Task]:
    try:
        if path.stat().st_size > MAX_LIST_BYTES:
            raise InvalidRequest(f"cannot read {path}: it is over {MAX_LIST_BYTES // 2**20} MiB")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"cannot read {path}: save it as UTF-8 ({error})") from None
    tasks = []
    # Not `splitlines`: a JSON string may hold U+2028 and the like.
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                tasks.append(_relative_to(path.parent, msgspec.json.decode(line, type=Task)))
                check_keys(line)
            except (ValueError, RecursionError) as error:
                raise InvalidRequest(f"{path}, line {number}, is not a task: {error}") from None
    return tasks


def _given(limits: RequestedLimits | None) -> dict[str, Any]:
    return {name: value for name, value in asdict(limits).items() if value is not None} if limits else {}


def _relative_to(folder: Path, task: Task) -> Task:
    def found(path: str) -> str:
        # By way of bytes, to refuse here a name that this system's locale cannot hold.
        return os.fsdecode(os.fsencode(folder / path))

    return replace(
        task,
        notebook=found(task.notebook),
        setup=task.setup and found(task.setup),
        grading=task.grading and found(task.grading),
        upload=list(map(found, as_list(task.upload))),
        grading_upload=list(map(found, as_list(task.grading_upload))),
    )
