"""A table that is drawn in a plot."""

from typing import Any

from firecell_guest._results.charts.model import Column, Series, objects
from firecell_guest._results.charts.mpl import styles
from firecell_guest._results.charts.mpl.marks import Mark
from firecell_guest._results.charts.mpl.styles import shown_text


def read_table(table: Any, has_headings: bool) -> Mark:
    cells = {place: cell for place, cell in table.get_celld().items() if cell.get_visible()}
    rows, places = (sorted({place[side] for place in cells}) for side in (0, 1))
    headings = rows.pop(0) if has_headings else None
    columns: dict[str, Column] = {}
    titles: dict[str, str | None] = {}
    fills: dict[str, Column] = {}
    for place in places:
        name = "labels" if place < 0 else f"column {place + 1}"
        body = [cells.get((row, place)) for row in rows]
        columns[name] = objects(cell and shown_text(cell.get_text()) for cell in body)
        titles[name] = shown_text(cells[headings, place].get_text()) if (headings, place) in cells else None
        if place >= 0:
            faces = [cell.get_facecolor() if cell else (0, 0, 0, 0) for cell in body]
            fills[f"{name} color"] = styles.hex_colors(styles.packed(faces))
    is_painted = len({color for column in fills.values() for color in column}) > 1
    return Mark(Series("table", None, columns | (fills if is_painted else {}), titles=titles))
