"""The cells that `firecell run` runs."""

from pathlib import Path
from typing import NamedTuple

from firecell._models.contexts import LANGUAGES
from firecell._sources.notebooks import SCRIPT_LANGUAGES, has_code, language_of, read_notebook, tags_of
from firecell_guest._wire.messages import script_cell


class ProgramCell(NamedTuple):
    code: str
    tags: tuple[str, ...] = ()


class Program(NamedTuple):
    language: str
    cells: list[ProgramCell]
    # A Python script's file, which it may read as it runs.
    script: Path | None = None


def read_program(path: Path, language: str | None) -> Program:
    """Read a notebook or a script as cells to run. `language` overrides the file's own."""
    notebook = read_notebook(path, LANGUAGES)
    language, cells = language or language_of(notebook), notebook["cells"]
    if path.suffix.lower() not in SCRIPT_LANGUAGES:
        return Program(
            language, [ProgramCell(cell["source"], tuple(tags_of(cell))) for cell in cells if has_code(cell)]
        )
    if language == "python":
        return Program(language, [ProgramCell(script_cell(path.name, cells[0]["source"]))], path)
    return Program(language, [ProgramCell(cells[0]["source"])])
