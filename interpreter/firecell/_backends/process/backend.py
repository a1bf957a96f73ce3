"""Keep a warm template, and fork it for each sandbox."""

import asyncio
import resource
from pathlib import Path

from firecell._backends import cgroups
from firecell._backends.base import DEFAULT_OPEN_FILES, Machine, Shape
from firecell._backends.custody import Handover
from firecell._backends.packets import SetupError
from firecell._backends.process.machine import ProcessMachine
from firecell._backends.process.template import Template, unavailable
from firecell._errors import BackendUnavailable, InvalidRequest, SandboxFailed


class ProcessBackend:
    name = "process"

    def __init__(self, data_dir: Path | None) -> None:
        self.soft_limits: list[str] = []
        self._data_dir = data_dir
        # The last is current. A dead one stays, because its sandboxes run on.
        self._templates: list[Template] = []
        self._replacing = asyncio.Lock()

    async def open(self) -> None:
        try:
            template = Template(self._data_dir)
        except OSError as error:
            raise BackendUnavailable(f"cannot start the template process: {error}") from None
        try:
            await template.warm()
            soft_limits = cgroups.soft_limits(template.cgroups, self.soft_limits if self._templates else None)
        except BaseException:
            await template.warden.close()
            raise
        self._templates.append(template)
        self.soft_limits = soft_limits

    async def prepare(self, shape: Shape) -> None:
        """One template serves every shape."""
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        if shape.open_files > max(most, DEFAULT_OPEN_FILES):
            raise InvalidRequest(f"`open_files` is {shape.open_files}, and this host allows firecell only {most}")

    async def start(self, shape: Shape, hostname: str) -> Machine:
        template = await self._live_template()
        try:
            return await self._fork(template, shape, hostname)
        except (BackendUnavailable, SandboxFailed):
            if template.warden.alive:
                raise
        # It died with the request in hand.
        return await self._fork(await self._live_template(), shape, hostname)

    def handover(self, machine: Machine) -> Handover:
        assert isinstance(machine, ProcessMachine)
        return machine.handover()

    async def reattach(self, handover: Handover, shape: Shape) -> Machine:
        machine = ProcessMachine(handover.line, handover.place)
        try:
            machine.reattach(handover, shape)
        except OSError:
            await machine.kill()
            raise
        return machine

    async def _live_template(self) -> Template:
        async with self._replacing:
            if not self._templates[-1].warden.alive:
                await self.open()
            return self._templates[-1]

    async def _fork(self, template: Template, shape: Shape, hostname: str) -> Machine:
        machine = ProcessMachine.under(template, hostname)
        try:
            await machine.start(template, shape, hostname)
        except BaseException as error:
            await machine.kill()
            if isinstance(error, SetupError):
                raise unavailable(error) from None
            if isinstance(error, OSError):
                raise SandboxFailed(f"cannot start a sandbox: {error!r}") from None
            raise
        return machine

    async def close(self) -> None:
        while self._templates:
            await self._templates.pop().warden.close()
