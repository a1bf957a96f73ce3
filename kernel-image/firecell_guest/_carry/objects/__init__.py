"""Reducers for objects that pickle refuses or gets wrong.

Stored pickles call the functions named `restore_…`, so none of those may move or change its signature.
"""

from firecell_guest._carry.objects import (
    arrow,
    concurrency,
    duckdb,
    figures,
    files,
    functions,
    images,
    iterators,
    libraries,
    sqlite,
    standard,
)
from firecell_guest._carry.objects.saving import Reducers

REDUCERS: Reducers = {
    key: reducer
    for module in (
        arrow,
        concurrency,
        duckdb,
        figures,
        files,
        functions,
        images,
        iterators,
        libraries,
        sqlite,
        standard,
    )
    for key, reducer in module.REDUCERS.items()
}
