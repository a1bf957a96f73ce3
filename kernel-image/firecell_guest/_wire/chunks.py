"""A snapshot's bytes on their way to the host. They are too many for frames, which are copied several times.

After the OPEN frame of a `save` or `load` stream, all that the guest sends is chunks: a kind, a size, and the bytes.
"""

import contextlib
import enum
import socket
import struct

HEADER = struct.Struct(">BQ")
# The shell messages that have the kernel do its part.
SAVE_REQUEST = "firecell_save"
LOAD_REQUEST = "firecell_load"
# Where the host keeps the files' chunks, in a snapshot's folder.
HOME_ARCHIVE = "home.tar"
REST_ARCHIVE = "rest.tar"


def enlarge_send_buffer(connection: socket.socket) -> None:
    """Enlarge a socket's buffer. With the usual one, sender and receiver take turns and do not run side by side."""
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**21)


class ChunkKind(enum.IntEnum):
    READY = 1  # empty; the agent waits for the kernel
    VARIABLES = 2  # a piece of the kernel's state
    HOME = 3  # a piece of a tar archive of the home
    REST = 4  # a piece of a tar archive of the other writable folders
    REPORT = 5  # JSON; the kernel's or the agent's final report
