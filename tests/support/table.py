"""Display values in this process, as a kernel does, and validate their results as the host does."""

import json

import msgspec

from firecell._kernels.results import to_result
from firecell._models.tables import Table
from firecell_guest._results.formatter import ResultFormatter
from firecell_guest._results.tables.handles import HANDLES
from firecell_guest._results.tables.pages import page

_FORMATTER = ResultFormatter()


def bundle_of(value):
    return json.loads(json.dumps(_FORMATTER.format(value)[0], allow_nan=False))


def result_of(value):
    return to_result({name: msgspec.Raw(json.dumps(part)) for name, part in bundle_of(value).items()})


def table_of(value):
    return result_of(value).table


def page_of(table, offset=0, column_offset=0):
    return msgspec.convert(page(HANDLES.get(table.handle), offset, 1000, column_offset), Table)


def names(table):
    return [column.name for column in table.columns]
