"""A gateway of the run's own. An embedded sandbox has no address to attach to, and its checkpoints do not last."""

import contextlib
import ctypes
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from firecell._backends.registry import configured_backend
from firecell._errors import BackendUnavailable, InvalidRequest
from firecell._util.data_dir import data_dir

_PR_SET_PDEATHSIG = 1
_LISTENING = "listening on "
# What `firecell image build` puts in a data directory, with the choice of backend for `auto`.
_INSTALLED = ("auto.json", "firecracker", "gvisor", "images", "snapshots")


class GatewayAddress(NamedTuple):
    url: str
    token: str


@contextlib.contextmanager
def private_gateway(backend: str | None, folder: Path) -> Iterator[GatewayAddress]:
    """Run a gateway that ends with this process, however that ends. Call it before any thread has started."""
    if sys.platform != "linux":
        raise BackendUnavailable("sandboxes run only on Linux; set FIRECELL_URL to use a gateway")
    _make_data_dir(folder, backend or os.environ.get("FIRECELL_BACKEND") or "auto")
    token = secrets.token_urlsafe(24)
    prctl = ctypes.CDLL(None).prctl
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "firecell",
                "serve",
                "--port=0",
                "--pool=0",
                "--no-tls",
                "--on-stop=destroy",
                f"--data-dir={folder}",
            ],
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
            yield GatewayAddress(line.removeprefix(_LISTENING).strip(), token)
        finally:
            gateway.terminate()


def _make_data_dir(folder: Path, backend: str) -> None:
    """Make a data directory that shares only the images. The machine's own may be in use by another gateway."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    links_images = configured_backend() is not None if backend == "auto" else backend != "process"
    if links_images and data_dir().exists() and data_dir().stat().st_dev != folder.stat().st_dev:
        raise InvalidRequest(
            f"to keep a failure's state, --out must be on the same file system as the images in {data_dir()}; "
            "choose another --out, or set FIRECELL_URL to use a gateway"
        )
    for name in _INSTALLED:
        if (folder / name).is_symlink():
            (folder / name).unlink()
        if (installed := data_dir() / name).exists() and not (folder / name).exists():
            (folder / name).symlink_to(installed)
