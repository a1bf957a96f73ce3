"""Dry runs of what a kernel and its agent will do, which leave nothing behind but warm caches."""

import asyncio
import hmac
import socket
import sys
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
import zmq
from tornado.ioloop import IOLoop
from zmq.eventloop.zmqstream import ZMQStream

from firecell_guest._kernel.session import BoundedSession
from firecell_guest._results.tables.handles import HANDLES
from firecell_guest._wire import FrameStream, Kind

_CELL = "import pandas as pd\nframe = pd.DataFrame({'name': ['a'], 'share': [0.5]})\nframe"


def warm_caches(shell: Any) -> None:
    _warm_chart_path(shell)
    try:
        raise ValueError("warm")
    except ValueError:
        shell.InteractiveTB.structured_traceback(*sys.exc_info(), tb_offset=0)
    # After the imports, since each new abstract class makes Python forget what it knew of the others.
    asyncio.run(_warm_message_path())
    warm_table_path(shell)


def warm_table_path(shell: Any) -> None:
    """Run a cell and format a table. Call it only in a kernel that has run no cell."""
    shell.should_run_async(_CELL, transformed_cell=shell.transform_cell(_CELL))
    compile(shell.compile.ast_parse(_CELL), "<warm-up>", "exec")
    callbacks, shell.events.callbacks = shell.events.callbacks, {event: [] for event in shell.events.callbacks}
    try:
        shell.run_cell("pass", silent=True)
    finally:
        shell.events.callbacks, shell.last_execution_result = callbacks, None
    for shown in (1, pd.DataFrame({"name": ["a", "b"], "count": [1, 2], "share": [0.25, 0.75]})):
        shell.display_formatter.format(shown)
    HANDLES.clear()


def _warm_chart_path(shell: Any) -> None:
    frame = pd.DataFrame({"name": ["a", "b"], "count": [1, 2], "share": [0.25, 0.75]})
    figure = frame.plot(x="name", title="warm").figure
    plt.plot([0, 1], [0.5, 1.5])
    for shown in (frame.describe(), figure):
        shell.display_formatter.format(shown)
    plt.close("all")
    shell.events.trigger("post_execute")
    HANDLES.clear()


async def _warm_message_path() -> None:
    """Send a Jupyter message and a frame. The sockets and threads end with the loop."""
    session, heard = BoundedSession(key=b"warm-up"), asyncio.Queue[Any]()
    with zmq.Context() as context, context.socket(zmq.ROUTER) as kernel, context.socket(zmq.DEALER) as agent:
        kernel.linger = agent.linger = 0
        kernel.bind("inproc://warm-up")
        agent.connect("inproc://warm-up")
        stream = ZMQStream(kernel, IOLoop.current())
        stream.on_recv(heard.put_nowait, copy=False)
        session.send(agent, "execute_request", {"code": _CELL}, parent=session.msg("status"))
        session.deserialize(session.feed_identities(await heard.get(), copy=False)[1], copy=False)
        stream.close()
    hmac.digest(b"warm-up", b"", "sha256")
    near, far = [FrameStream(*await asyncio.open_connection(sock=end)) for end in socket.socketpair()]
    await near.write_json(Kind.OPEN, {})
    await far.read()
    near.close()
    far.close()
