"""The leader of a command's session, and the parent of all that the command leaves without one.

The program is its child. So the program leads no group and may call `setsid`, and a kill can find each descendant.
It is also a script, and so imports nothing of firecell's.
"""

import contextlib
import os
import signal
import sys
import time
from typing import NoReturn

_NAME = b"command-leader"
# As a fork of the agent it holds on to much memory, and becoming a small program would hold up a short command.
_STAYS_A_FORK_S = 0.5


def lead(program: int, variables: dict[str, str] | None = None) -> NoReturn:
    """Reap orphans until the program ends, and leave that for the agent to reap. Call it with all signals blocked.

    A fork is given the `variables` that Python needs to start.
    """
    with contextlib.suppress(OSError), open("/proc/self/comm", "wb") as name:
        name.write(_NAME)
    deadline = time.monotonic() + _STAYS_A_FORK_S
    while True:
        ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT | (os.WNOHANG if variables else 0))
        if ended and ended.si_pid == program:
            os._exit(0)
        elif ended:
            os.waitpid(ended.si_pid, 0)
        elif (left_s := deadline - time.monotonic()) > 0:
            signal.sigtimedwait([signal.SIGCHLD], left_s)
        else:
            with contextlib.suppress(OSError):
                os.execve(sys.executable, [sys.executable, "-I", "-S", __file__, str(program)], variables or {})
            variables = None


if __name__ == "__main__":
    lead(int(sys.argv[1]))
