"""What a sandbox reports must stay small and valid when it is put in E2B's terms."""

import asyncio
import contextlib
import datetime
import json
from types import SimpleNamespace

from firecell._models.charts import Axes, Axis, Chart, Series
from firecell._models.commands import WatchEvent, WatchQuery
from firecell._models.executions import Result
from firecell._models.files import FileDetails, FileInfo
from firecell._models.tables import Column, Table
from firecell._util.tasks import TaskScope
from firecell_gateway._e2b.charts import chart_of
from firecell_gateway._e2b.results import TableFetcher, result_of
from firecell_gateway._e2b.watchers import PolledWatch

LONG = "x" * 2**20


def json_of(**series):
    axis = Axis(label=None, scale="linear")
    axes = Axes(title=None, x=axis, y=axis, series=[Series(**series)])
    return json.dumps(chart_of(Chart(title=None, axes=[axes])), allow_nan=False)


def test_a_long_name_is_not_repeated_for_each_of_many_bars():
    assert len(json_of(type="bar", label=LONG, x=[1.0] * 50, y=[1.0] * 50)) < 100
    assert len(json_of(type="histogram", label=LONG, edges=[1.0] * 51, counts=[1.0] * 50)) < 100


def test_numbers_that_overflow_are_left_out():
    assert json.loads(json_of(type="pie", label=None, fractions=[1e308]))["elements"][0]["angle"] is None
    text = f"[{'9' * 400}+1j]"
    assert "json" not in result_of(Result(kind="text", text=text, mime={"text/plain": text}, is_value=True))


def test_the_names_of_columns_count_towards_what_is_fetched_of_a_table():
    asked = []

    def table_with(name):
        sizes = {"total_rows": 1, "total_columns": 50, "index_columns": 0}
        return Table(columns=[Column(name=name, type="integer")], rows=[[1]], truncated=True, handle="t", **sizes)

    async def page(_, query):
        asked.append(query)
        return table_with(f"{query.column_offset}{LONG}")

    assert asyncio.run(TableFetcher(SimpleNamespace(page=page)).data_of(table_with("first"))) is None
    assert len(asked) == 32


def test_a_watcher_gives_every_event_and_only_so_much_of_their_entries():
    async def stat(path):
        details = FileDetails(mode=0, owner=LONG, group="", entry_size=0)
        return FileInfo(path=path, type="file", size=0, mime=None, modified_at=datetime.datetime.min, details=details)

    async def events():
        for _ in range(50):
            yield WatchEvent(type="write", path="file")

    async def taken():
        commands = SimpleNamespace(watch=lambda _: contextlib.nullcontext(events()))
        sandbox = SimpleNamespace(commands=commands, files=SimpleNamespace(stat=stat), is_paused=False)
        watcher = PolledWatch(sandbox, WatchQuery(path="/home/user"), with_entries=True, tasks=TaskScope("a watch"))
        await watcher.task
        return await watcher.take()

    assert ["entry" in event for event in asyncio.run(taken())] == [True] * 4 + [False] * 46
