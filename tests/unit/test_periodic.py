"""Repeated background work."""

import asyncio
from unittest import mock

import pytest

from firecell._util.periodic import repeat


def test_a_step_is_repeated_after_any_error_and_each_new_failure_is_logged(caplog):
    outcomes = [KeyError("bug"), KeyError("bug"), None, KeyError("bug"), OSError("full"), asyncio.CancelledError]
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(repeat(mock.AsyncMock(side_effect=outcomes), 0, "sweep", expected=(OSError,)))
    assert [(record.args[1].args, bool(record.exc_info)) for record in caplog.records] == [
        (("bug",), True),
        (("bug",), True),
        (("full",), False),
    ]
