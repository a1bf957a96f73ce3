"""The formats that host and guest share. It is the only part of the guest that the host imports."""

from firecell_guest._wire.frames import MAX_FRAME_BYTES, MAX_PARTS, Decoder, Frame, Kind, WireError, encode
from firecell_guest._wire.stream import CHUNK_BYTES, FrameStream

VERSION = 1
# The entries that the kernel adds to a MIME bundle, and the host takes out.
TABLE_MIME = "application/vnd.firecell.table+json"
WIDGET_MIME = "application/vnd.jupyter.widget-view+json"
CHART_MIME = "application/vnd.firecell.chart+json"
# The shell message by which the host asks a kernel about its variables and tables.
QUERY_REQUEST = "firecell_inquiry"
# The message after which an agent repeats what it has kept of the last cell.
REPLAY_MARK = "firecell_recall"
# The header field that marks a Jupyter client's message, and says whose it is.
ROUTING_ID_KEY = "firecell_ticket"
# What ends the name of a service that works as root.
AS_ROOT = "_as_root"

__all__ = [
    "CHUNK_BYTES",
    "MAX_FRAME_BYTES",
    "MAX_PARTS",
    "Decoder",
    "Frame",
    "FrameStream",
    "Kind",
    "WireError",
    "encode",
]
