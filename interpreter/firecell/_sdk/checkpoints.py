"""`box.checkpoints`."""

import builtins

from firecell._errors import CheckpointNotFound
from firecell._models.checkpoints import Checkpoint
from firecell._sdk import local
from firecell._sdk.drivers import SandboxDriver
from firecell._sdk.local import LocalPath
from firecell._sdk.twins import SandboxPart, blocking, on_loop


class AsyncCheckpoints(SandboxPart):
    """`Checkpoints` for asyncio."""

    @on_loop
    async def list(self, *, of_all: bool = False) -> builtins.list[Checkpoint]:
        """List this sandbox's checkpoints, oldest first, or with `of_all` those of every sandbox, ended ones too."""
        return await self._driver.checkpoints(of_all)

    @on_loop
    async def delete(self, checkpoint: Checkpoint | str) -> None:
        await self._driver.delete_checkpoint(await _id_of(self._driver, checkpoint))

    @on_loop
    async def export(self, checkpoint: Checkpoint | str, destination: LocalPath) -> None:
        """Save a checkpoint's home as a tar archive, even if the rest of it is damaged."""
        await local.save(self._driver.export_checkpoint(await _id_of(self._driver, checkpoint)), destination)


class Checkpoints(SandboxPart):
    """A sandbox's checkpoints, each given as itself, by id or by name. This object works after the sandbox ends."""

    list = blocking(AsyncCheckpoints.list)
    delete = blocking(AsyncCheckpoints.delete)
    export = blocking(AsyncCheckpoints.export)


async def _id_of(driver: SandboxDriver, checkpoint: Checkpoint | str) -> str:
    """Find a checkpoint by its id among all, or by its name among this sandbox's."""
    if isinstance(checkpoint, Checkpoint):
        return checkpoint.id
    known = await driver.checkpoints(of_all=True)
    named = [one for one in known if one.sandbox_id == driver.id and one.name == checkpoint]
    if found := [one for one in known if one.id == checkpoint] or named:
        return found[-1].id
    raise CheckpointNotFound(f"there is no checkpoint {checkpoint!r}")
