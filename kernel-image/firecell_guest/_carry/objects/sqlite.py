"""SQLite's connections, cursors and rows. A database in memory goes with its connection."""

import contextlib
import functools
import math
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from firecell_guest._carry import rebuild
from firecell_guest._carry.objects.saving import Reducers, Saving, in_child, refuse
from firecell_guest._results.charts.watching import wrap

_CONNECTION = "a SQLite connection"
_PARAMETERS = ("database", "timeout", "detect_types", "isolation_level", "check_same_thread", "factory")
_KEPT_OPTIONS = ("timeout", "detect_types", "check_same_thread")
_ATTRIBUTES = ("row_factory", "text_factory")
_PRAGMAS = (
    *("automatic_index", "busy_timeout", "cache_size", "foreign_keys", "ignore_check_constraints"),
    *("legacy_alter_table", "recursive_triggers", "reverse_unordered_selects", "synchronous", "query_only"),
)
_OWN_FUNCTIONS = "SELECT name FROM pragma_function_list WHERE NOT builtin UNION SELECT name FROM pragma_collation_list"
_MAX_REPLAYED_ROWS = 1_000_000

# A statement, and the rows to run it for.
_Step = tuple[str, list[tuple[object, ...]]]

# How each connection was opened, which it does not show. By its id, since it takes no weak reference.
_options: dict[int, dict[str, Any]] = {}


def watch_connecting() -> None:
    wrap(sqlite3, "connect", _connect)
    sqlite3.connect.__module__ = "sqlite3"
    sqlite3.dbapi2.connect = sqlite3.connect


def _connect(connect: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    connection = connect(*arguments, **options)
    _options[id(connection)] = dict(zip(_PARAMETERS, arguments, strict=False)) | options
    return connection


def _is_closed(connection: Any) -> bool:
    try:
        sqlite3.Connection.cursor(connection)
    except sqlite3.ProgrammingError as error:
        if "closed" not in str(error):
            refuse(f"{_CONNECTION} of another thread's")
        return True
    return False


def _reduce_connection(connection: Any, saving: Saving) -> Any:
    attributes = dict(getattr(connection, "__dict__", {}))
    if _is_closed(connection):
        return restore_connection, (type(connection), None), attributes, None, None, rebuild.set_attributes
    attributes |= {name: getattr(connection, name) for name in _ATTRIBUTES}
    return restore_connection, (type(connection), _describe(connection)), attributes, None, None, rebuild.set_attributes


def _describe(connection: Any) -> dict[str, Any]:
    given = _options.get(id(connection), {})
    options = {name: given[name] for name in _KEPT_OPTIONS if name in given}
    with _asking(connection) as ask, contextlib.closing(sqlite3.Connection(":memory:")) as fresh:
        if names := sorted(set(ask(_OWN_FUNCTIONS)) - set(fresh.execute(_OWN_FUNCTIONS))):
            refuse(f"{_CONNECTION} with the Python function {names[0][0]}")
        files = {name: file if file.startswith("/") else "" for _, name, file in ask("PRAGMA database_list")}
        temporary = _dump(ask, "temp") if files.pop("temp", None) is not None else []
        pragmas = {name: ask(f"PRAGMA {name}")[0][0] for name in _PRAGMAS}
        uncommitted, last_row = None, ask("SELECT last_insert_rowid()")[0][0]
        if not connection.in_transaction:
            images = _images(connection, files)
        elif not any(files.values()) and not temporary:
            images, drops = in_child(lambda: _committed(connection, files), _CONNECTION)
            uncommitted = [*drops, *(step for name in files for step in _dump(ask, name))]
        elif connection.total_changes or getattr(connection, "autocommit", True) is not False:
            refuse(f"{_CONNECTION} with a transaction that is not committed")
        else:
            images = _images(connection, files)
    uri = str(given.get("database")) if given.get("uri") else ""
    return {
        "options": options | {"isolation_level": connection.isolation_level},
        "autocommit": getattr(connection, "autocommit", None),
        "is_read_only": "mode=ro" in uri,
        "shared_memory": uri if "cache=shared" in uri and not files["main"] else None,
        "last_row": last_row,
        "files": files,
        "images": images,
        "temporary": temporary,
        "pragmas": pragmas,
        "uncommitted": uncommitted,
    }


@contextlib.contextmanager
def _asking(connection: Any) -> Iterator[Callable[[str], list[Any]]]:
    """Yield a function that runs a query and gives plain rows, whatever the connection's factories are."""
    text_factory, connection.text_factory = connection.text_factory, str
    try:
        yield lambda query: sqlite3.Cursor(connection).execute(query).fetchall()
    finally:
        connection.text_factory = text_factory


def _images(connection: Any, files: dict[str, str]) -> dict[str, bytes]:
    with _asking(connection) as ask:
        used = [name for name, file in files.items() if not file and ask(f"PRAGMA {quoted(name)}.page_count")[0][0]]
    return {name: connection.serialize(name=name) for name in used}


def _committed(connection: Any, files: dict[str, str]) -> tuple[dict[str, bytes], list[_Step]]:
    """Return the databases as a rollback leaves them, and the steps that empty those."""
    with _asking(connection) as ask:
        ask("ROLLBACK")
        drops: list[_Step] = [
            (f"DROP {kind} IF EXISTS {quoted(schema)}.{quoted(name)}", [()])
            for schema in files
            for kind, name, _ in reversed(_objects(ask, schema))
            if not name.startswith("sqlite_")
        ]
    return _images(connection, files), drops


def _objects(ask: Callable[[str], list[Any]], schema: str) -> list[tuple[str, str, str]]:
    """List a database's objects, tables first. A `+` keeps converters from a column."""
    return ask(
        f"SELECT +type, +name, +sql FROM {quoted(schema)}.sqlite_master WHERE sql NOTNULL ORDER BY type != 'table'"
    )


def _dump(ask: Callable[[str], list[Any]], schema: str) -> list[_Step]:
    """Return the steps that make a database's contents, for those which cannot be copied page by page."""
    steps: list[_Step] = []
    counters: list[_Step] = []
    for kind, name, sql in _objects(ask, schema):
        table = f"{quoted(schema)}.{quoted(name)}"
        if sql.startswith("CREATE VIRTUAL"):
            refuse(f"{_CONNECTION} with a virtual table that is temporary or not committed")
        if name == "sqlite_sequence":
            counters = [(f"DELETE FROM {table}", [()]), _rows(ask, schema, name, sql)]
        elif not name.startswith("sqlite_"):
            start, _, rest = sql.partition(f"{kind.upper()} ")
            steps.append((f"{start}{kind.upper()} {quoted(schema)}.{rest}", [()]))
            steps += [_rows(ask, schema, name, sql)] if kind == "table" else []
    return steps + counters


def _rows(ask: Callable[[str], list[Any]], schema: str, name: str, sql: str) -> _Step:
    described = ask(f"PRAGMA {quoted(schema)}.table_info({quoted(name)})")
    columns = [quoted(column[1]) for column in described]
    if "WITHOUT" not in sql.rpartition(")")[2].upper():
        columns.append("_rowid_")
    table = f"{quoted(schema)}.{quoted(name)}"
    rows = ask(f"SELECT {', '.join(f'+{column} AS c' for column in columns)} FROM {table}")
    return f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})", rows


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def restore_connection(kind: Any, saved: dict[str, Any] | None) -> object:
    connection = kind.__new__(kind)
    if saved is None:
        sqlite3.Connection.__init__(connection, ":memory:")
        sqlite3.Connection.close(connection)
        return connection
    files, options = saved["files"], saved["options"] | {"database": saved["files"]["main"] or ":memory:"}
    if saved["is_read_only"]:
        options |= {"database": f"{Path(files['main']).as_uri()}?mode=ro", "uri": True}
    if shared := saved.get("shared_memory"):
        options |= {"database": shared, "uri": True}
    sqlite3.Connection.__init__(connection, **options | {"isolation_level": None})
    _options[id(connection)] = options
    cursor = sqlite3.Cursor(connection)
    for name, file in list(files.items())[1:]:
        cursor.execute(f"ATTACH ? AS {quoted(name)}", [file or ":memory:"])
    for name, image in saved["images"].items():
        if shared and name == "main":
            # Loading it directly would part it from the other connections.
            with contextlib.closing(sqlite3.Connection(":memory:")) as source:
                source.deserialize(image)
                source.backup(connection)
        else:
            connection.deserialize(image, name=name)
    for statement, rows in saved["temporary"]:
        _run(cursor, statement, rows)
    for name, value in saved["pragmas"].items():
        cursor.execute(f"PRAGMA {name} = {value}")
    if saved["uncommitted"] is not None:
        for statement, rows in [("BEGIN", [()]), ("PRAGMA defer_foreign_keys = 1", [()]), *saved["uncommitted"]]:
            _run(cursor, statement, rows)
        cursor.execute("PRAGMA defer_foreign_keys = 0")
    if options["isolation_level"] is not None:
        connection.isolation_level = options["isolation_level"]
    if saved["autocommit"] is not None:
        connection.autocommit = saved["autocommit"]
    if saved.get("last_row") and not saved["pragmas"]["query_only"]:
        # After its cursors, which set it too.
        rebuild.AFTER_VARIABLES.append(functools.partial(_replay_counts, cursor, 1, saved["last_row"]))
    return connection


def _run(cursor: sqlite3.Cursor, statement: str, rows: list[Any]) -> None:
    if rows == [()]:
        cursor.execute(statement)
    else:
        cursor.executemany(statement, rows)


def _reduce_cursor(cursor: Any, saving: Saving) -> Any:
    attributes = {"arraysize": cursor.arraysize, "row_factory": cursor.row_factory, **getattr(cursor, "__dict__", {})}
    is_closed, query = _is_closed(cursor.connection), None
    try:
        if not is_closed and cursor.description:
            query = saving.once(cursor, lambda: in_child(lambda: _query_for_the_rest(cursor), "a SQLite cursor"))
            is_closed = query is None
        elif not is_closed:
            cursor.fetchone()
    except sqlite3.ProgrammingError:
        is_closed = True
    arguments = (type(cursor), cursor.connection, is_closed, query, cursor.rowcount, cursor.lastrowid)
    return restore_cursor, arguments, attributes, None, None, rebuild.set_attributes


def _query_for_the_rest(cursor: Any) -> str | None:
    """Return a query that gives the rows which have not been fetched, or None if the cursor is closed."""
    cursor.row_factory, cursor.connection.text_factory = None, str
    try:
        rows = cursor.fetchall()
    except sqlite3.ProgrammingError:
        return None
    names = [quoted(column[0]) for column in cursor.description]
    columns = ", ".join(f"column{place} AS {name}" for place, name in enumerate(names, 1))
    values = ", ".join(f"({', '.join(map(_literal, row))})" for row in rows or [[None] * len(names)])
    return f"SELECT {columns} FROM (VALUES {values}) LIMIT {len(rows)}"


def _literal(value: object) -> str:
    if isinstance(value, str):
        return f"CAST(x'{value.encode().hex()}' AS TEXT)"
    if isinstance(value, bytes):
        return f"x'{value.hex()}'"
    if isinstance(value, int | float):
        return repr(value) if math.isfinite(value) else f"{math.copysign(9, value)}e999"
    return "NULL" if value is None else refuse("a SQLite cursor with converted rows that have not been fetched")


def restore_cursor(
    kind: Any, connection: Any, is_closed: bool, query: str | None, row_count: int, last_row: int | None
) -> object:
    cursor = kind.__new__(kind)
    sqlite3.Cursor.__init__(cursor, connection)
    if _is_closed(connection):
        return cursor
    if 0 < row_count <= _MAX_REPLAYED_ROWS:
        _replay_counts(cursor, row_count, last_row or 0)
    if is_closed:
        sqlite3.Cursor.close(cursor)
    elif query:
        # While it has rows to give, no table can be dropped.
        rebuild.AFTER_VARIABLES.append(functools.partial(sqlite3.Cursor.execute, cursor, query))
    return cursor


def _replay_counts(cursor: Any, row_count: int, last_row: int) -> None:
    """Set `rowcount` and `lastrowid`, as only a statement can."""
    other = sqlite3.Cursor(cursor.connection)
    other.execute("SAVEPOINT firecell")
    other.execute("CREATE TEMP TABLE firecell_counts (n INTEGER PRIMARY KEY)")
    numbers = "WITH RECURSIVE c(n) AS (SELECT ? UNION ALL SELECT n + 1 FROM c WHERE n < ?) SELECT n FROM c"
    sqlite3.Cursor.execute(cursor, f"INSERT INTO firecell_counts {numbers}", (last_row - row_count + 1, last_row))
    other.execute("DROP TABLE firecell_counts")
    other.execute("RELEASE firecell")


def _reduce_row(row: Any, saving: Saving) -> Any:
    return restore_row, (type(row), tuple(sqlite3.Row.keys(row)), tuple(row))


def restore_row(kind: Any, names: tuple[str, ...], values: tuple[object, ...]) -> object:
    return sqlite3.Row.__new__(kind, _cursor_with_columns(names), values)


@functools.lru_cache(16)
def _cursor_with_columns(names: tuple[str, ...]) -> sqlite3.Cursor:
    with contextlib.closing(sqlite3.Connection(":memory:")) as connection:
        return connection.execute(f"SELECT {', '.join(f'0 AS {quoted(name)}' for name in names)} LIMIT 0")


REDUCERS: Reducers = {
    ("sqlite3", "Connection"): _reduce_connection,
    ("sqlite3", "Cursor"): _reduce_cursor,
    ("sqlite3", "Row"): _reduce_row,
}
