"""What every backend gives a sandbox: the guest's code, its variables, and a uid on the host."""

import io
import json
import secrets
import socket
import subprocess
import sys
import tarfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import firecell_guest
from firecell._errors import BackendUnavailable
from firecell_guest._wire.layout import ENVIRONMENT, PREFIX, STARTUP
from firecell_guest._wire.network import NO_PROXY_HOSTS, PROXY_URL

GUEST_PACKAGE = Path(firecell_guest.__file__).parent

# Past this, thread pools sized by the cores would use up a sandbox's process limit.
_MAX_MATH_THREADS = 8
# No convention gives these to accounts or to containers. A uid apiece keeps Linux's per-user quotas apart.
_SANDBOX_UIDS = range(0x7000_0000, 0x7FFE_0000)
_NOBODY = 65534


def environment(python_folder: str, cores: int, more_packages: Iterable[str] = ()) -> dict[str, str]:
    """Return the variables of every sandbox. None is taken from the host's."""
    # `nproc` obeys the first, so they are set only where they limit something.
    thread_limits = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS") if cores > _MAX_MATH_THREADS else ()
    return {
        "HOME": "/home/user",
        "USER": "user",
        "LOGNAME": "user",
        "SHELL": "/bin/bash",
        "LANG": "C.UTF-8",
        "PATH": f"/opt/firecell/bin:{ENVIRONMENT}/bin:{PREFIX}/bin:{python_folder}:/usr/local/bin:/usr/bin:/bin",
        "PYTHONPATH": ":".join(["/opt/firecell", STARTUP, *more_packages]),
        "XDG_CACHE_HOME": "/var/cache",
        "IPYTHONDIR": "/var/cache/ipython",
        "MPLCONFIGDIR": "/var/cache/matplotlib",
        "MPLBACKEND": "module://matplotlib_inline.backend_inline",
        **dict.fromkeys(thread_limits, str(_MAX_MATH_THREADS)),
        # curl reads only the lower case of the first, and some programs only the upper.
        **dict.fromkeys(("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"), PROXY_URL),
        "no_proxy": ",".join(NO_PROXY_HOSTS),
    }


def code_archive(plan: object, **more_files: bytes) -> bytes:
    """Pack the guest's code and its plan into a tar archive, which is the same for the same files."""
    sources = sorted([*GUEST_PACKAGE.rglob("*.py"), *GUEST_PACKAGE.glob("_agent/languages/setup.*")])
    files = {str(file.relative_to(GUEST_PACKAGE.parent)): file.read_bytes() for file in sources}
    files |= {**more_files, "plan.json": json.dumps(plan).encode()}
    with io.BytesIO() as packed:
        with tarfile.open(fileobj=packed, mode="w") as archive:
            for name, content in files.items():
                entry = tarfile.TarInfo(name)
                entry.size, entry.mode = len(content), 0o755
                archive.addfile(entry, io.BytesIO(content))
        return packed.getvalue()


def unprivileged_uid() -> int:
    """Choose the host uid and gid for a sandbox that root starts. In a container, few may be mapped."""
    mapped = [list(map(int, line.split())) for line in Path("/proc/self/uid_map").read_text().splitlines()]
    for uid in (secrets.choice(_SANDBOX_UIDS), _NOBODY):
        if any(first <= uid < first + count for first, _, count in mapped):
            return uid
    raise BackendUnavailable("this user namespace has no uid but root for a sandbox; run firecell as an ordinary user")


def start_program(module: str, channel: socket.socket, stderr: IO[bytes] | None = None) -> subprocess.Popen[bytes]:
    """Run a module of the guest's package on the host, in a clean environment, with `channel` as its argument."""
    return subprocess.Popen(
        [sys.executable, "-P", "-S", "-m", f"firecell_guest.{module}", str(channel.fileno())],
        env={"PYTHONPATH": str(GUEST_PACKAGE.parent), "LANG": "C.UTF-8"},
        cwd="/",
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=stderr,
        pass_fds=[channel.fileno()],
        start_new_session=True,
    )
