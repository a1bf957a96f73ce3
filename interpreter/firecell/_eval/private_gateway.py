"""A gateway of the run's own. An embedded sandbox has no address, so nobody could attach to one that was kept."""

import contextlib
import ctypes
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

from firecell._errors import BackendUnavailable

_PR_SET_PDEATHSIG = 1
_LISTENING = "listening on "


class Address(NamedTuple):
    url: str
    token: str


@contextlib.contextmanager
def private_gateway(backend: str | None) -> Iterator[Address]:
    """It ends with this process, however that ends. Call it before any thread has started."""
    if sys.platform != "linux":
        raise BackendUnavailable("sandboxes run only on Linux; set FIRECELL_URL to use a gateway")
    token = secrets.token_urlsafe(24)
    prctl = ctypes.CDLL(None).prctl
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            [sys.executable, "-P", "-m", "firecell", "serve", "--port=0", "--pool=0"],
            env={**os.environ, "FIRECELL_TOKEN": token, **({"FIRECELL_BACKEND": backend} if backend else {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            # Ctrl-C is for the run, which still needs the gateway while it stops.
            start_new_session=True,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM)),
        ) as gateway,
    ):
        try:
            line = next((line for line in gateway.stdout or () if line.startswith(_LISTENING)), None)
            if line is None:
                log.seek(0)
                raise BackendUnavailable(log.read().strip().removeprefix("firecell: "))
            yield Address(line.removeprefix(_LISTENING).strip(), token)
        finally:
            gateway.terminate()
