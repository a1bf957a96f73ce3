"""ipykernel's thread for output, woken by its loop's own means and not through a pair of ZeroMQ sockets."""

import contextvars
import os
from collections.abc import Callable
from typing import Any, cast

import zmq
from ipykernel.iostream import IOPubThread
from tornado.platform.asyncio import BaseAsyncIOLoop
from zmq.eventloop.zmqstream import ZMQStream

_FORKS_LINGER_MS = 3000


class OutputThread(IOPubThread):
    def __init__(self, *arguments: Any, pipe_address: str, **options: Any) -> None:
        self._pipe_address = pipe_address
        super().__init__(*arguments, **options)
        # In the caller's context, text from a pipe would go to the cell that began the caller's thread or task.
        self._context = contextvars.Context()

    @property
    def is_drained(self) -> bool:
        """Whether all that was scheduled has been done."""
        return not self._events

    def schedule(self, work: Callable[[], object]) -> None:
        if self.thread.is_alive():
            self._events.append(work)
            self._wake()
        else:
            work()

    def _wake(self) -> None:
        cast("BaseAsyncIOLoop", self.io_loop).asyncio_loop.call_soon_threadsafe(
            self._run_scheduled, context=self._context
        )

    def _run_scheduled(self) -> None:
        for _ in range(len(self._events)):
            try:
                self._events[0]()
            finally:
                self._events.popleft()

    def _setup_pipe_in(self) -> None:
        """Listen for the output of forks. ipykernel takes a TCP port, where it would answer in place of a server."""
        self._pipe_uuid = os.urandom(16)
        pipe = self.socket.context.socket(zmq.PULL)
        pipe.linger = 0
        pipe.bind(self._pipe_address)
        self._pipe_in = ZMQStream(pipe, self.io_loop)
        self._pipe_in.on_recv(self._handle_pipe_msg)

    def _setup_pipe_out(self) -> tuple[zmq.Context[Any], zmq.Socket[Any]]:
        # A fork cannot use its parent's context.
        context = zmq.Context()
        pipe = context.socket(zmq.PUSH)
        pipe.linger = _FORKS_LINGER_MS
        pipe.connect(self._pipe_address)
        return context, pipe

    def _setup_event_pipe(self) -> None:
        pass

    async def _run_event_pipe_gc(self) -> None:
        """Do nothing. ipykernel's would wake an idle kernel every 10 s."""
