"""The service with which the host corrects a microVM's clock. It counts cycles, and no time server steers it."""

import time
from typing import Any

from firecell_guest._system.user import as_root
from firecell_guest._wire import FrameStream, Kind


async def serve_clock(stream: FrameStream, request: dict[str, Any]) -> None:
    if request["shift_ns"]:
        with as_root():
            time.clock_settime_ns(time.CLOCK_REALTIME, time.time_ns() + request["shift_ns"])
    await stream.write_json(Kind.REPLY, {"value": time.time_ns()})
