"""The kernel provisioner. Unlike `argv`, it can choose private endpoints and raise the cause of a failed start."""

import asyncio
import os
import secrets
import signal
import weakref
from typing import Any

from jupyter_client.connect import KernelConnectionInfo
from jupyter_client.manager import KernelManager
from jupyter_client.provisioning.local_provisioner import LocalProvisioner

from firecell._provisioner.daemon_client import DaemonClient, private_folder

_POLL_S = 0.02


class SandboxProvisioner(LocalProvisioner):
    """A provisioner that asks the daemon for a kernel.

    The base class writes the connection file, with CurveZMQ keys if they are asked for. It starts no process.
    """

    _daemon: DaemonClient | None = None
    _is_launched = False
    _exit_code: int | None = 0

    @property
    def has_process(self) -> bool:
        return self._is_launched

    async def pre_launch(self, **kwargs: Any) -> dict[str, Any]:
        manager = self.parent
        if isinstance(manager, KernelManager) and self._daemon is None:
            # Any user of this machine could read a kernel's output from a TCP port.
            manager.cleanup_connection_file()
            manager.transport, manager.cache_ports = "ipc", False
            manager.ip = str(private_folder() / secrets.token_hex(8))
        return await super().pre_launch(**kwargs)

    async def launch_kernel(self, cmd: list[str], **kwargs: Any) -> KernelConnectionInfo:
        assert isinstance(self.parent, KernelManager)
        if self._daemon is None:
            self._daemon = DaemonClient(cmd[0], kwargs["env"], os.getpid(), self._note)
            weakref.finalize(self, self._daemon.disconnect).atexit = False
        try:
            await self._daemon.start(
                self.kernel_spec.resource_dir, self.parent.connection_file, kwargs.get("cwd") or "."
            )
        except BaseException:
            self._daemon.disconnect()
            raise
        self._is_launched, self._exit_code = True, None
        return self.connection_info

    async def poll(self) -> int | None:
        if self._exit_code is None and self._daemon and (ended := self._daemon.poll()):
            self._exit_code = 1 if ended.problem else 0
            if ended.problem:
                self._note(ended.reason)
        return self._exit_code

    async def wait(self) -> int | None:
        while await self.poll() is None:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
        self._is_launched = False
        return self._exit_code

    async def send_signal(self, signum: int) -> None:
        if signum == signal.SIGINT and self._daemon:
            self._daemon.interrupt()
        elif signum in (signal.SIGTERM, signal.SIGKILL) and await self.poll() is None:
            # The manager says only afterwards whether this is a restart. The next launch or `cleanup` does the work.
            self._exit_code = -signum

    async def kill(self, restart: bool = False) -> None:
        await self.send_signal(signal.SIGKILL)

    async def terminate(self, restart: bool = False) -> None:
        await self.send_signal(signal.SIGTERM)

    async def cleanup(self, restart: bool = False) -> None:
        if self._daemon and not restart:
            self._exit_code = self._exit_code or 0
            await self._daemon.close()

    def resolve_path(self, path_str: str) -> str | None:
        """Resolve no path, since one in a sandbox's output names nothing on this machine."""
        return None

    def _note(self, text: str) -> None:
        self.log.warning("firecell: %s", text)
