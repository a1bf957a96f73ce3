"""The cells that `firecell run` runs."""

from pathlib import Path
from typing import NamedTuple

from firecell._models.contexts import LANGUAGES
from firecell._sources.notebooks import SCRIPT_LANGUAGES, has_code, language_of, read_notebook, tags_of


class MayRaise(str):
    """The code of a cell with Jupyter's tag `raises-exception`: an error in it does not stop the run."""


class Program(NamedTuple):
    language: str
    cells: list[str]


def read_program(path: Path) -> Program:
    notebook = read_notebook(path, LANGUAGES)
    language, cells = language_of(notebook), notebook["cells"]
    if path.suffix.lower() in SCRIPT_LANGUAGES:
        return Program(language, [cells[0]["source"]])
    code = (cell for cell in cells if has_code(cell))
    return Program(language, [(MayRaise if "raises-exception" in tags_of(one) else str)(one["source"]) for one in code])
