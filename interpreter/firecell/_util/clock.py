"""Keep the time for which a process stood still out of its event loop's deadlines.

What was awaited has usually come meanwhile, or was held up by the stall itself. So a deadline that passed then proves
nothing against a sandbox, a hook or a client.
"""

import asyncio

_TICK_S = 0.2
# A running loop looks at its clock at least once in a tick.
_STALL_S = 0.5
# So that deadlines still come on a loop that does nothing but stall.
_CHARGED_S = 0.01


def discount_stalls(loop: asyncio.AbstractEventLoop) -> None:
    """From now on `loop.time()` skips stalls, and falls behind `time.monotonic()`. Call it on the loop's thread."""
    if not isinstance(loop, asyncio.BaseEventLoop):
        return
    clock = loop.time
    last_look, stalled_s = clock(), 0.0

    def time() -> float:
        nonlocal last_look, stalled_s
        now = clock()
        if now - last_look > _STALL_S:
            stalled_s += now - last_look - _CHARGED_S
        last_look = now
        return now - stalled_s

    def tick() -> None:
        loop.call_later(_TICK_S, tick)

    # In place of a subclass, since a cluster's worker is given its loop by Ray.
    loop.time = time  # type: ignore[method-assign]
    tick()
