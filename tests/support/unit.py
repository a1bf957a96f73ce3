"""The check that a unit test starts no process and no server."""

import contextlib
import sys

import pytest

_EVENTS = {"os.fork", "os.forkpty", "os.posix_spawn", "os.system", "socket.bind", "subprocess.Popen"}
_is_forbidden = False


def _audit(event, arguments):
    if _is_forbidden and event in _EVENTS:
        pytest.fail(f"tests/unit starts no process and no server, so move this test: {event}{arguments[:2]}")


# An audit hook cannot be removed, so it stays and is switched.
sys.addaudithook(_audit)


@contextlib.contextmanager
def forbid_processes_and_servers():
    global _is_forbidden
    _is_forbidden = True
    try:
        yield
    finally:
        _is_forbidden = False
