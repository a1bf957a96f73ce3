"""The cells that `firecell run` runs."""

from pathlib import Path

from firecell._sources.notebooks import has_code, read_notebook, tags_of


class MayRaise(str):
    """The code of a cell with Jupyter's tag `raises-exception`: an error in it does not stop the run."""


def read_cells(path: Path) -> list[str]:
    cells = read_notebook(path)["cells"]
    if path.suffix.lower() == ".py":
        return [cells[0]["source"]]
    return [
        (MayRaise if "raises-exception" in tags_of(cell) else str)(cell["source"]) for cell in cells if has_code(cell)
    ]
