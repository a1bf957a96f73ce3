"""What host and guest say to each other through the door. It is the only guest code that the host imports."""

from firecell_guest._wire.frames import MAX_FRAME_BYTES, MAX_PARTS, Decoder, Frame, Kind, WireError, encode
from firecell_guest._wire.ledger import Ledger
from firecell_guest._wire.link import Link
from firecell_guest._wire.stream import CHUNK_BYTES, FrameStream

VERSION = 1

__all__ = [
    "CHUNK_BYTES",
    "MAX_FRAME_BYTES",
    "MAX_PARTS",
    "VERSION",
    "Decoder",
    "Frame",
    "FrameStream",
    "Kind",
    "Ledger",
    "Link",
    "WireError",
    "encode",
]
