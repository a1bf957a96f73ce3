"""Keeping a guest's own clock with the host's."""

import time

from firecell._agent.client import AgentClient
from firecell._agent.protocol import ShiftClock

INTERVAL_S = 600.0

_TOLERANCE_NS = 20 * 10**6


async def correct(agent: AgentClient) -> None:
    """Shift the clock by as much as it is sure to be wrong, so that a slow answer cannot make it worse."""
    earliest = time.time_ns()
    theirs = await agent.call(ShiftClock(0))
    shift_ns = min(max(theirs, earliest), time.time_ns()) - theirs
    if abs(shift_ns) > _TOLERANCE_NS:
        await agent.call(ShiftClock(shift_ns))
