"""DuckDB's connections and relations. A database in memory goes with its connection.

A connection is read in a fork, because a query would end the result that it has yet to give.
"""

import contextlib
import functools
import importlib
import os
import re
import sys
import tempfile
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from firecell_guest._carry import rebuild
from firecell_guest._carry.objects.saving import Reducers, Saving, in_child, refuse
from firecell_guest._carry.objects.sqlite import quoted
from firecell_guest._results.charts.watching import wrap

_CONNECTION = "a DuckDB connection"
_COPY = "firecell_copy"
# DuckDB's name for a Python object that a query reads.
_SOURCE = re.compile(r"__duckdb_source_\w+")
_NO_SETTINGS = ("access_mode", "schema", "temp_directory")
# Either forbids what comes after it.
_LAST_SETTINGS = ("enable_external_access", "lock_configuration")
_EXTENSIONS = "SELECT extension_name FROM duckdb_extensions() WHERE loaded"
_SETTINGS = "SELECT name, value, scope FROM duckdb_settings() WHERE value NOTNULL"
_UNDONE_BY = {"register": "unregister", "create_function": "remove_function"}

# The calls that gave each connection a Python object, which it does not give back. By method and name.
_given: weakref.WeakKeyDictionary[Any, dict[tuple[str, str], Any]] = weakref.WeakKeyDictionary()


def watch_registering(duckdb: Any) -> None:
    wrap(duckdb.DuckDBPyConnection, "close", _close)
    for method, undoing in _UNDONE_BY.items():
        for name in (method, undoing):
            wrap(duckdb.DuckDBPyConnection, name, functools.partial(_note_call, method, name == undoing))
            wrap(duckdb, name, functools.partial(_call_method, name))


def _close(close: Any, connection: Any, /) -> None:
    close(connection)
    _given.pop(connection, None)


def _call_method(name: str, _: object, /, *arguments: Any, connection: Any = None, **options: Any) -> Any:
    return getattr(connection or _duckdb().default_connection(), name)(*arguments, **options)


def _note_call(method: str, undoes: bool, call: Any, connection: Any, /, *arguments: Any, **options: Any) -> Any:
    result = call(connection, *arguments, **options)
    key = (method, arguments[0] if arguments else options.get("name") or options["view_name"])
    _given.setdefault(connection, {})[key] = (arguments, options)
    if undoes:
        del _given[connection][key]
    return result


def _duckdb() -> Any:
    return importlib.import_module("duckdb")


def default_connection(saving: Saving) -> Any:
    """Return the default connection, unless it is as a new kernel would make it."""
    if "duckdb" not in sys.modules:
        return None
    connection = _duckdb().default_connection()
    saved = _read_once(connection, saving)
    return None if saved and saved["is_blank"] and not _given.get(connection) else connection


def restore_default_connection(connection: Any) -> None:
    _duckdb().set_default_connection(connection)


def _reduce_connection(connection: Any, saving: Saving) -> Any:
    if (saved := _read_once(connection, saving)) is None:
        return restore_closed_connection, ()
    given = _given.get(connection, {}).items()
    # SQL may have dropped a registered view.
    calls = [(method, *call) for (method, name), call in given if method != "register" or name in saved["views"]]
    return (
        restore_connection,
        (saved["sibling"], saved["database"]),
        (calls, saved["session"]),
        None,
        None,
        restore_session,
    )


def _read_once(connection: Any, saving: Saving) -> dict[str, Any] | None:
    def read() -> dict[str, Any] | None:
        earlier = saving.already_read(type(connection))
        with tempfile.TemporaryDirectory() as folder:
            if saved := in_child(lambda: _describe(connection, earlier, folder), _CONNECTION):
                saved["sibling"] = None if saved["sibling"] is None else earlier[saved["sibling"]]
                for database in saved["database"]["attached"]:
                    database["image"] = database["image"] and np.fromfile(database["image"], np.uint8)
        return saved

    return saving.once(connection, read)


def _describe(connection: Any, earlier: list[Any], folder: str) -> dict[str, Any] | None:
    duckdb = _duckdb()
    try:
        connection.cursor()
    except duckdb.ConnectionException:
        return None
    result = connection.to_arrow_table() if _has_pending_result(connection) else None

    def ask(query: str) -> list[Any]:
        return list(connection.execute(query).fetchall())

    def beyond_usual(query: str) -> list[Any]:
        return sorted(set(ask(query)) - set(fresh.execute(query).fetchall()))

    if ask("SELECT txid_current()") == ask("SELECT txid_current()"):
        refuse(f"{_CONNECTION} with a transaction that is not committed")
    if ask("SELECT 1 FROM duckdb_secrets() WHERE NOT persistent"):
        refuse(f"{_CONNECTION} with a temporary secret")
    fresh = duckdb.connect()
    changed = [one for one in beyond_usual(_SETTINGS) if one[0] not in _NO_SETTINGS]
    settings = [(name, value) for name, value, _ in sorted(changed, key=lambda one: one[0] in _LAST_SETTINGS)]
    session = {"settings": settings, "result": result, **_describe_session(connection, ask)}
    database: dict[str, Any] = {"extensions": [], "attached": []}
    if (sibling := _sibling_among(connection, earlier)) is None:
        database = {"extensions": beyond_usual(_EXTENSIONS), "attached": _describe_attached(ask, folder)}
    is_bare = sibling is None and [(one["path"], one["image"]) for one in database["attached"]] == [(None, None)]
    is_blank = is_bare and result is None and not any(session.values())
    views = {name for (name,) in ask("SELECT view_name FROM duckdb_views() WHERE temporary")}
    return {"views": views, "sibling": sibling, "database": database, "session": session, "is_blank": is_blank}


def _has_pending_result(connection: Any) -> bool:
    """Tell whether a query has rows to give. Since DuckDB 2, nothing else runs until they are fetched."""
    if not connection.description or not hasattr(connection, "abort"):
        return bool(connection.description)
    try:
        connection.sql("SELECT 1").fetchall()
    except _duckdb().ResourceInUseException:
        return True
    return False


def _sibling_among(connection: Any, earlier: list[Any]) -> int | None:
    """Find an earlier connection to the same database, such as the one whose cursor this is."""
    connection.execute(f"ATTACH ':memory:' AS {_COPY} (READ_WRITE)") if earlier else None
    try:
        for place, other in enumerate(earlier):
            with contextlib.suppress(_duckdb().Error):
                other.cursor().execute(f"USE {_COPY}")
                return place
        return None
    finally:
        connection.execute(f"DETACH DATABASE IF EXISTS {_COPY}")


def _describe_attached(ask: Callable[[str], list[Any]], folder: str) -> list[dict[str, Any]]:
    attached = []
    listed = (
        "SELECT database_name, path, type, readonly FROM duckdb_databases() WHERE NOT internal ORDER BY database_oid"
    )
    for number, (name, path, kind, is_read_only) in enumerate(ask(listed)):
        image = None
        if path is None and _has_objects(ask, name):
            image = f"{folder}/{number}"
            views = f"SELECT schema_name, view_name, sql FROM duckdb_views() WHERE database_name = {_text(name)}"
            # No file can hold a view of a Python object.
            for schema, view, sql in ask(views):
                if _SOURCE.search(sql):
                    place = f"{quoted(name)}.{quoted(schema)}"
                    ask(
                        f"CREATE TABLE {place}.{_COPY} AS FROM {place}.{quoted(view)}; DROP VIEW {place}.{quoted(view)}"
                    )
                    ask(f"ALTER TABLE {place}.{_COPY} RENAME TO {quoted(view)}")
            ask(f"ATTACH {_text(image)} AS {_COPY} (STORAGE_VERSION 'latest')")
            ask(f"COPY FROM DATABASE {quoted(name)} TO {_COPY}; DETACH {_COPY}")
        attached.append({"name": name, "path": path, "kind": kind, "is_read_only": is_read_only, "image": image})
    return attached


def _has_objects(ask: Callable[[str], list[Any]], database: str) -> bool:
    own = f"WHERE database_name = {_text(database)}"
    lists = [f"SELECT 1 FROM duckdb_sequences() {own}"]
    lists += [f"SELECT 1 FROM duckdb_{one}() {own} AND NOT internal" for one in ("tables", "views", "schemas", "types")]
    return any(map(ask, [*lists, f"SELECT 1 FROM duckdb_functions() {own} AND NOT internal"]))


def _describe_session(connection: Any, ask: Callable[[str], list[Any]]) -> dict[str, Any]:
    """Describe what is the connection's alone: temporary objects, variables and prepared statements."""
    own = "WHERE database_name = 'temp'"
    connection.execute("SET arrow_lossless_conversion = true")
    before = [
        sql.replace("CREATE SEQ", "CREATE TEMP SEQ", 1) for (sql,) in ask(f"SELECT sql FROM duckdb_sequences() {own}")
    ]
    before += _temporary_macros(connection, ask)
    tables = [
        (name, sql, connection.sql(f"FROM temp.{quoted(name)}").to_arrow_table())
        for name, sql in ask(f"SELECT table_name, sql FROM duckdb_tables() {own} ORDER BY table_oid")
    ]
    after, frames = [sql for (sql,) in ask(f"SELECT sql FROM duckdb_indexes() {own}")], {}
    for name, sql in ask(f"SELECT view_name, sql FROM duckdb_views() {own} AND NOT internal ORDER BY view_oid"):
        if ("register", name) in _given.get(connection, {}):
            continue
        if _SOURCE.search(sql) or "_scan(0x" in sql:
            frames[name] = connection.sql(f"FROM temp.{quoted(name)}").to_arrow_table()
        else:
            after.append(sql)
    for name, kind in ask("SELECT name, type FROM duckdb_variables()"):
        ((value,),) = ask(f"SELECT getvariable({_text(name)})::VARCHAR")
        before.append(f"SET VARIABLE {quoted(name)} = {'NULL' if value is None else f'{_text(value)}::{kind}'}")
    after += [
        f"PREPARE {quoted(name)} AS {sql}"
        for name, sql in ask("SELECT name, statement FROM duckdb_prepared_statements()")
    ]
    return {"before": before, "tables": tables, "frames": frames, "after": after}


def _temporary_macros(connection: Any, ask: Callable[[str], list[Any]]) -> list[str]:
    statements = []
    listed = "SELECT function_name, function_type, len(parameters), macro_definition FROM duckdb_functions()"
    for name, kind, count, body in ask(f"{listed} WHERE database_name = 'temp' AND NOT internal ORDER BY function_oid"):
        is_table = kind == "table_macro"
        try:
            ask(f"{'FROM' if is_table else 'SELECT'} temp.{quoted(name)}({', '.join('0' * (count + 1))})")
        except _duckdb().BinderException as error:
            # Only this message shows the defaults of its parameters.
            if len(signatures := re.findall(r"^\t.*?(\(.*\))$", str(error), re.MULTILINE)) == 1:
                statements.append(f"CREATE TEMP MACRO {quoted(name)}{signatures[0]} AS {'TABLE' * is_table} {body}")
                continue
        refuse(f"{_CONNECTION} with the temporary macro {name}")
    return statements


def _text(value: str) -> str:
    return "'" + value.replace("'", "''") + "'"


def restore_closed_connection() -> object:
    with _duckdb().connect() as connection:
        return connection


def restore_connection(sibling: Any, database: dict[str, Any]) -> object:
    if sibling is not None:
        return sibling.cursor()
    first = database["attached"][0]
    connection = _duckdb().connect(first["path"] or ":memory:", read_only=first["is_read_only"])
    for (name,) in database["extensions"]:
        connection.load_extension(name)
    for one in database["attached"]:
        if one is not first or (not one["path"] and one["name"] != "memory"):
            options = f"TYPE {one['kind']}{', READ_ONLY' * one['is_read_only']}"
            connection.execute(f"ATTACH {_text(one['path'] or ':memory:')} AS {quoted(one['name'])} ({options})")
        if (image := one.pop("image")) is not None:
            with tempfile.TemporaryDirectory() as folder:
                image.tofile(file := os.path.join(folder, "copy"))
                connection.execute(f"ATTACH {_text(file)} AS {_COPY} (READ_ONLY)")
                connection.execute(f"COPY FROM DATABASE {_COPY} TO {quoted(one['name'])}; DETACH {_COPY}").fetchall()
    return connection


def restore_session(connection: Any, state: tuple[list[Any], dict[str, Any]]) -> None:
    calls, session = state

    def run(statements: list[str]) -> None:
        for statement in statements:
            connection.execute(statement).fetchall()

    def over(name: str, table: object, statement: str) -> None:
        _with_sources(connection.execute, statement, {name: table})

    for method, arguments, options in calls:
        getattr(connection, method)(*arguments, **options)
    for name, table in session["frames"].items():
        connection.register(name, table)
    for name, value in session["settings"]:
        if connection.execute(f"SELECT current_setting({_text(name)})::VARCHAR").fetchall() != [(value,)]:
            run([f"SET {quoted(name)} = {_text(value)}"])
    run(session["before"])
    for name, sql, table in session["tables"]:
        run([sql])
        over(_COPY, table, f"INSERT INTO temp.{quoted(name)} FROM {_COPY}")
        connection.fetchall()
    run(session["after"])
    if session["result"] is not None:
        rebuild.AFTER_VARIABLES.append(functools.partial(over, _COPY, session["result"], f"FROM {_COPY}"))


def _with_sources(method: Callable[..., Any], query: str, sources: dict[str, object], **options: object) -> Any:
    """Run a query that reads these tables by name. DuckDB looks for them among its caller's variables."""
    return eval("method(query, **options)", {"method": method, "query": query, "options": options}, sources)


def _reduce_relation(relation: Any, saving: Saving) -> Any:
    """Reduce a relation to its query, with a copy of each Python object that it reads."""
    if (connection := getattr(relation, "_con", None)) is None:
        refuse("a DuckDB relation")
    if _read_once(connection, saving) is None:
        return restore_closed_relation, ()
    query, sources = saving.once(relation, lambda: in_child(lambda: _describe_relation(relation), "a DuckDB relation"))
    return restore_relation, (connection, query, sources, relation._params, relation.alias)


def _describe_relation(relation: Any) -> tuple[str, dict[str, object]]:
    connection = relation._con
    if connection.description:
        connection.abort()
    connection.execute("SET arrow_lossless_conversion = true").fetchall()
    query = relation.sql_query()
    names = sorted(set(_SOURCE.findall(query)))
    tables = {f"firecell_{name[2:]}": connection.sql(f"FROM {quoted(name)}").to_arrow_table() for name in names}
    return _SOURCE.sub(lambda name: f"firecell_{name[0][2:]}", query), tables


def restore_relation(connection: Any, query: str, sources: dict[str, object], parameters: object, alias: str) -> object:
    return _with_sources(connection.sql, query, sources, params=parameters, alias=alias)


def restore_closed_relation() -> object:
    with _duckdb().connect() as connection:
        return connection.sql("SELECT 1")


def restore_type(name: str) -> object:
    return _duckdb().sqltype(name)


REDUCERS: Reducers = {
    (package, name): reducer
    for package in ("_duckdb", "duckdb")
    for name, reducer in {
        "DuckDBPyConnection": _reduce_connection,
        "DuckDBPyRelation": _reduce_relation,
        "DuckDBPyType": lambda kind, _: (restore_type, (str(kind),)),
    }.items()
}
