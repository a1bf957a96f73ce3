"""What earlier releases stored, as `tests/stored/make` saved it."""

import json
import sys
import tarfile

import pytest

from support import REPOSITORY

RELEASES = sorted(path.parent for path in REPOSITORY.glob("tests/stored/*/store.json"))
assert RELEASES

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
resumes = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the snapshots were made by Python 3.11")


def read_json(path):
    return json.loads(path.read_text())


def unpack(archive, folder):
    with tarfile.open(archive) as opened:
        opened.extractall(folder, filter="fully_trusted")
    return folder


def assert_same_replies(http, replies):
    """Assert that a gateway still answers each request as the release did, but for what is not stored."""
    for path, reply in replies.items():
        assert_holds(http.get(path).json(), reply, path, ignore={"hard_limits", "soft_limits", "last_activity", "node"})


def assert_holds(now, then, where, ignore=()):
    """Assert that one JSON value has all that an earlier one had. Its objects may have gained fields."""
    if isinstance(then, dict) and isinstance(now, dict):
        for name in then.keys() - set(ignore):
            assert name in now, f"{where} has lost {name}: {now}"
            assert_holds(now[name], then[name], f"{where}.{name}", ignore)
    elif isinstance(then, list) and isinstance(now, list) and len(now) == len(then):
        for place, pair in enumerate(zip(now, then, strict=True)):
            assert_holds(*pair, f"{where}[{place}]", ignore)
    else:
        assert now == then, f"{where} is {now!r}, and was {then!r}"
