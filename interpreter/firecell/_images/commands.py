"""Running the commands of a build, with their output shown as it comes."""

import collections
import os
import shlex
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from firecell._errors import FirecellError

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

# Mounts are private, so removing a build's folder cannot reach the host's /dev. Nothing outlives firecell.
_UNSHARE = ("setpriv", "--pdeathsig=KILL", "unshare", "--ipc", "--mount", "--pid", "--kill-child", "--mount-proc")
_NETWORK_SETTINGS = ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL")
_LINES_IN_ERROR, _LONGEST_LINE = 20, 2000


def network_settings() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.upper() in _NETWORK_SETTINGS}


def run_unshared(command: Sequence[str | Path], on_line: Callable[[str], None], shown: str | None = None) -> None:
    """Run a command in mount, PID and IPC namespaces of its own. A failure's message has its last lines."""
    last_lines: collections.deque[str] = collections.deque(maxlen=_LINES_IN_ERROR)
    with subprocess.Popen(
        [*_UNSHARE, *command],
        env={"PATH": SYSTEM_PATH, "LANG": "C.UTF-8", **network_settings()},
        umask=0o022,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as process:
        assert process.stdout
        try:
            while line := process.stdout.readline(_LONGEST_LINE):
                last_lines.append(line)
                on_line(line.strip())
        except BaseException:
            process.kill()
            process.communicate()
            raise
    if process.returncode:
        shown = shown.strip() if shown else shlex.join(map(str, command))
        raise FirecellError(f"this step of the build failed: {shown}\n{''.join(last_lines).rstrip()}")
