"""The backend that keeps a warm template process for each image, and forks it for each sandbox."""

import asyncio
import resource
from collections import defaultdict
from pathlib import Path

from firecell._backends import cgroups
from firecell._backends.base import Machine
from firecell._backends.freezer import Freezer
from firecell._backends.process.machine import ProcessMachine
from firecell._backends.process.mounts import SnapshotMounts
from firecell._backends.process.template import Template, unavailable
from firecell._backends.supervision.handover import Handover
from firecell._backends.supervision.packets import SetupError
from firecell._backends.supervision.supervisor import machine_name
from firecell._errors import BackendUnavailable, InvalidRequest, SandboxFailed
from firecell._models.machines import DEFAULT_OPEN_FILES, ImageBuild, MachineSpec

# Templates of built images that no sandbox runs on. Each holds a warm interpreter, and its build on the disk.
_MAX_IDLE = 3


class ProcessBackend:
    name = "process"

    def __init__(self, data_dir: Path | None) -> None:
        self.soft_limits: list[str] = []
        self._data_dir = data_dir
        self._mounts = SnapshotMounts()
        # The last of each image is current. A dead one stays for as long as its sandboxes run on.
        self._templates: list[Template] = []
        self._replacing: defaultdict[ImageBuild | None, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def open(self, image: ImageBuild | None = None) -> Template:
        try:
            template = Template(self._data_dir, image)
        except OSError as error:
            raise BackendUnavailable(f"cannot start the template process: {error}") from None
        try:
            await template.warm()
            soft_limits = cgroups.soft_limits(template.cgroups, self.soft_limits if self._templates else None)
        except BaseException:
            await template.supervisor.close()
            raise
        self._templates.append(template)
        self.soft_limits = soft_limits
        return template

    async def prepare(self, spec: MachineSpec) -> None:
        """Check the spec, and start the template of a built image. One template serves all its specs."""
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        if spec.open_files > max(most, DEFAULT_OPEN_FILES):
            raise InvalidRequest(f"`open_files` is {spec.open_files}, and this host allows firecell only {most}")
        if spec.image:
            await self._live_template(spec.image)

    async def start(self, spec: MachineSpec, hostname: str) -> Machine:
        template = await self._live_template(spec.image)
        try:
            return await self._fork(template, spec, hostname)
        except (BackendUnavailable, SandboxFailed):
            if template.supervisor.alive:
                raise
        # It died with the request in hand.
        return await self._fork(await self._live_template(spec.image), spec, hostname)

    def handover(self, machine: Machine) -> Handover:
        assert isinstance(machine, ProcessMachine)
        return machine.handover()

    def freezer(self, machine: Machine) -> Freezer:
        assert isinstance(machine, ProcessMachine)
        return machine.freezer

    async def reattach(self, handover: Handover, spec: MachineSpec) -> Machine:
        machine = ProcessMachine(handover.shim, handover.relative_path, self._mounts)
        try:
            machine.reattach(handover, spec)
        except OSError:
            await machine.kill()
            raise
        return machine

    async def _live_template(self, image: ImageBuild | None) -> Template:
        async with self._replacing[image]:
            current = next((one for one in reversed(self._templates) if one.image == image), None)
            if current and current.supervisor.alive:
                # The least recently used come first.
                self._templates.remove(current)
                self._templates.append(current)
                await self._close_ended()
                return current
            while len(idle := [one for one in self._templates if one.image and not one.machines]) >= _MAX_IDLE:
                self._templates.remove(idle[0])
                await asyncio.shield(idle[0].supervisor.close())
            return await self.open(image)

    async def _close_ended(self) -> None:
        while ended := next((one for one in self._templates[:-1] if one.supervisor.has_ended), None):
            self._templates.remove(ended)
            await asyncio.shield(ended.supervisor.close())

    async def _fork(self, template: Template, spec: MachineSpec, hostname: str) -> Machine:
        machine = ProcessMachine(template.supervisor.shim, f"doors/{machine_name(hostname)}", self._mounts)
        try:
            await machine.start(template, spec, hostname)
        except BaseException as error:
            await machine.kill()
            if isinstance(error, SetupError):
                raise unavailable(error) from None
            if isinstance(error, OSError):
                raise SandboxFailed(f"cannot start a sandbox: {error!r}") from None
            raise
        return machine

    async def close(self) -> None:
        self._mounts.close()
        while self._templates:
            await self._templates.pop().supervisor.close()
