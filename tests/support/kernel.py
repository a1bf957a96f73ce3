"""Kernelspecs in scratch folders, and jupyter_client's own manager and client for them."""

import contextlib
import os
import socket
import threading

import psutil
from jupyter_client.manager import KernelManager
from jupyter_client.session import Session

from firecell._provisioner import kernelspecs as specs
from firecell._provisioner.settings import KernelspecSettings
from firecell._provisioner.upload_allowlist import DEFAULT_OFFER
from support import TOKEN

BASH = {"argv": ["python", "-m", "bash_kernel", "-f", "{connection_file}"], "language": "bash", "env": {"PS1": "$"}}

WAIT_S = 60


def scratch_variables(folder):
    names = {"JUPYTER_DATA_DIR": "jupyter", "JUPYTER_CONFIG_DIR": "config", "XDG_CONFIG_HOME": "config"}
    return {name: str(folder / part) for name, part in {**names, "IPYTHONDIR": "ipython"}.items()}


def install(name, provisioner=True, token=TOKEN, offers=(), **settings):
    """Install a kernelspec like `firecell kernel install`, without its slow trial run."""
    chosen = KernelspecSettings(offers=[DEFAULT_OFFER, *offers], **settings)
    specs.install(specs.spec_folder(name, None), name, chosen, token if chosen.url else None, provisioner)
    return name


def daemons_of(pid):
    ending = ["firecell._provisioner.keeper", str(pid)]
    return [one for one in psutil.process_iter(["cmdline"]) if (one.info["cmdline"] or [])[-2:] == ending]


def sandbox_ids(gateway):
    return {kernel["sandbox_id"] for kernel in gateway.http.get("/api/kernels").json()}


class ZmqClient:
    def __init__(self, manager):
        # With the manager's session, a second client would take the first one's place.
        self.channels = manager.client(session=Session(key=manager.session.key))
        self.channels.start_channels(hb=False)
        self.seen = []

    def until(self, kind, parent=None, **content):
        """Return the first such message on iopub, which may have come already."""
        position = 0
        while True:
            if position == len(self.seen):
                self.seen.append(self.channels.get_iopub_msg(timeout=WAIT_S))
            message = self.seen[position]
            position += 1
            is_child = parent in (None, message["parent_header"].get("msg_id"))
            if message["msg_type"] == kind and is_child and content.items() <= message["content"].items():
                return message

    def reply_to(self, message_id):
        while (reply := self.channels.get_shell_msg(timeout=WAIT_S))["parent_header"]["msg_id"] != message_id:
            pass
        return reply["content"]

    def finish(self, message_id):
        """Wait for a cell's reply, and return it with its stdout and its messages."""
        self.until("status", message_id, execution_state="idle")
        messages = [one for one in self.seen if one["parent_header"].get("msg_id") == message_id]
        self.seen = [one for one in self.seen if one["parent_header"].get("msg_id") != message_id]
        stdout = "".join(one["content"]["text"] for one in messages if one["content"].get("name") == "stdout")
        return {**self.reply_to(message_id), "stdout": stdout, "messages": messages}

    def run(self, code):
        return self.finish(self.channels.execute(code))

    def stdout_of(self, code):
        outcome = self.run(code)
        assert outcome["status"] == "ok", outcome
        return outcome["stdout"].strip()

    def start(self, code):
        """Start a cell, and return once it is running."""
        message_id = self.channels.execute(f"print('started', flush=True)\n{code}")
        self.until("stream", message_id)
        return message_id

    def close(self):
        self.channels.stop_channels()


@contextlib.contextmanager
def running(name, folder, **options):
    manager = KernelManager(kernel_name=name, **options)
    manager.start_kernel(cwd=os.fspath(folder))
    try:
        with contextlib.closing(ZmqClient(manager)) as client:
            yield manager, client
    finally:
        if manager.has_kernel:
            manager.shutdown_kernel()


class TcpProxy:
    """A TCP proxy to a gateway, which can drop data and cut connections."""

    def __init__(self, port):
        self.refuses = self.swallows = False
        self.swallowed = b""
        self._port = port
        self._sockets = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        sockets, self._sockets = self._sockets, []
        for one in sockets:
            with contextlib.suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)
        self.swallows, self.swallowed = False, b""

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                caller = self._listener.accept()[0]
                if self.refuses:
                    caller.close()
                    continue
                pair = [caller, socket.create_connection(("127.0.0.1", self._port))]
                self._sockets += pair
                for ends in (pair, pair[::-1]):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink):
        with source, contextlib.suppress(OSError):
            while data := source.recv(2**16):
                if self.swallows:
                    self.swallowed += data
                else:
                    sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)
