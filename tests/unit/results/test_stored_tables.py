"""`--compare` against notebooks from Jupyter, and from a release whose tables had fewer labels."""

import numpy as np
import pandas as pd
import pytest

from firecell._eval.compare.displays import compare_displays
from firecell._eval.compare.findings import Findings
from firecell._eval.compare.stored import StoredOutput
from firecell._eval.compare.tolerances import Tolerances
from firecell._eval.tasks import TaskSettings
from firecell_guest._wire import TABLE_MIME
from support.table import bundle_of

OLDER_FIELDS = ("columns", "rows", "total_rows", "total_columns", "index_columns", "truncated")


def differs(stored, value):
    new = bundle_of(value)
    findings = Findings(Tolerances.of(TaskSettings()))
    compare_displays(StoredOutput("display_data", data=stored), StoredOutput("display_data", data=new), findings)
    return bool(findings.differences)


def grouped(number):
    return pd.DataFrame({"v": [10, number]}).groupby(np.array([0, 1])).max()


def relabelled(number):
    return pd.DataFrame({"v": [10, number]}).style.relabel_index(["Cost"], axis=1).set_caption("EUR")


def named(number):
    return pd.DataFrame({"v": [10, number]}).rename_axis(columns="kind")


@pytest.mark.parametrize("make", [grouped, relabelled, named])
def test_labels_that_an_older_entry_lacks_are_no_difference(make):
    entry = bundle_of(pd.DataFrame({"v": [10, 20]}))[TABLE_MIME]
    stored = bundle_of(make(20)) | {TABLE_MIME: {name: entry[name] for name in OLDER_FIELDS}}
    assert (differs(stored, make(20)), differs(stored, make(21))) == (False, True)


def test_an_array_is_compared_by_its_text():
    stored = {"text/plain": "array([0.3, 1. ])"}
    assert (differs(stored, np.array([0.1 + 0.2, 1])), differs(stored, np.array([0.4, 1]))) == (False, True)
