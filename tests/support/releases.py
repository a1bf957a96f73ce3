"""What earlier releases stored, as `tests/stored/make` saved it."""

import tarfile

from support import REPOSITORY

RELEASES = sorted(path.parent for path in REPOSITORY.glob("tests/stored/*/store.json"))
assert RELEASES


def unpack(archive, folder):
    with tarfile.open(archive) as opened:
        opened.extractall(folder, filter="fully_trusted")
    return folder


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
