"""Compare the box in which Jupyter stores a DuckDB query with the table that firecell makes of it."""

import re

from firecell._eval.compare.findings import Findings
from firecell._eval.compare.tables import compare_rows
from firecell._models.tables import Table, Value

_COUNT = re.compile(r"(?<![>\d])(\d{1,18}) rows\b")
# DuckDB and JSON spell these alike.
_PLAIN_TYPES = ("string", "integer", "float", "boolean", "decimal", "date", "datetime", "category", "object")


def is_box(text: str) -> bool:
    return text.startswith("┌") and "\n├" in text


def compare_box(text: str, table: Table, findings: Findings) -> None:
    heading, _, rest = text.partition("\n├")
    body, _, footer = re.sub("\n├", "\n└", rest, count=1).partition("\n└")
    names, rows = next(iter(_rows_of(heading)), []), _rows_of(body)
    gaps = [place for place, row in enumerate(rows) if set(row) <= {"·", "…"}]
    counted = _COUNT.search(footer)
    count = int(counted[1]) if counted else table.total_rows if gaps else len(rows)
    new_names = [column.name for column in table.columns]
    cut = names.index("…") if "…" in names else len(names)
    places = [place if place < cut else place - len(names) for place in range(len(names)) if place != cut]
    fits = len(names) == len(new_names) or cut < len(names) <= len(new_names)
    if count != table.total_rows:
        findings.add_mismatches("the table", [("its number of rows", count, table.total_rows)])
    elif not (fits and all(_is_start(names[place], new_names[place]) for place in places)):
        findings.add_mismatches("the table", [("its column names", names, new_names)])
    else:
        places = [one for one in places if table.columns[one].type in _PLAIN_TYPES and not table.columns[one].timezone]
        numbered = list(enumerate(rows[: gaps[0]] if gaps else rows))
        numbered += (
            [(count - len(rows) + place, rows[place]) for place in range(gaps[-1] + 1, len(rows))] if gaps else []
        )
        pairs = [
            (f"row {number + 1}", [row[one] for one in places], [_spelled(table, number, one) for one in places])
            for number, row in numbered
            if 0 <= number < len(table.rows) and len(row) == len(names)
        ]
        same = findings.tolerances.same_text
        compare_rows([names[one] for one in places], pairs, lambda a, b: _is_start(a, b) or same(a, b), findings)
        if (len(pairs), len(places)) != (count, table.total_columns) or "…" in body:
            findings.note_not_compared(
                "the parts of a query's result that are not stored, or are stored only as DuckDB prints them"
            )


def _rows_of(text: str) -> list[list[str]]:
    return [[value.strip() for value in line.split("│")[1:-1]] for line in text.split("\n") if line.startswith("│")]


def _is_start(shown: str, whole: str) -> bool:
    return whole.startswith(shown[:-1]) if shown.endswith("…") else shown == whole


def _spelled(table: Table, row: int, column: int) -> str:
    value: Value = table.rows[row][column]
    if value is None or isinstance(value, bool):
        return "NULL" if value is None else str(value).lower()
    text = str(value).strip().replace("\n", "\\n")
    return text.replace("T", " ") if table.columns[column].type == "datetime" else text
