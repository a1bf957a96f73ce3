"""Comparing with a stored table that has no caption, no Styler's labels, and no index of keys from 0 to n-1."""

from msgspec.structs import replace

from firecell._models.tables import Table


def without_details(table: Table) -> Table:
    return replace(table, caption=None, column_axis=[])


def has_new_labels(old: Table, new: Table, is_styled: bool) -> bool:
    """Tell whether the two may differ only in labels that `old` could not have had."""
    if is_styled:
        return _labels(old) != _labels(new)
    is_numbered = all(row[:1] == [number] for number, row in enumerate(new.rows))
    return is_numbered and (old.index_columns, new.index_columns) == (0, 1) and new.columns[0].type == "integer"


def values_only(table: Table) -> Table:
    """Drop the index, and number the columns."""
    skip = table.index_columns
    return replace(
        table,
        columns=[replace(column, name=str(place)) for place, column in enumerate(table.columns[skip:], 1)],
        rows=[row[skip:] for row in table.rows],
        last_rows=[],
        total_columns=table.total_columns - skip,
        index_columns=0,
    )


def _labels(table: Table) -> object:
    return [column.name for column in table.columns], [row[: table.index_columns] for row in table.rows]
