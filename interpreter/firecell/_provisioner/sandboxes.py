"""Open the sandbox that a kernelspec asks for, embedded or on a gateway."""

import os
from pathlib import Path
from typing import NamedTuple, Protocol

from firecell._messaging.envelopes import Envelope
from firecell._models.parsing import build_request
from firecell._models.sandboxes import SandboxRequest
from firecell._provisioner.settings import KernelspecSettings
from firecell._sdk import operations
from firecell._sdk.connection import Connection
from firecell._sdk.loop import background_loop


class KernelChannel(Protocol):
    """Whole messages to and from the kernel, as an `Attachment` carries them."""

    end_reason: str | None

    async def send(self, envelope: Envelope) -> None: ...

    async def receive(self) -> Envelope | None: ...

    def close(self) -> None: ...


class KernelSandbox(NamedTuple):
    connection: Connection
    link: KernelChannel


async def open_sandbox(settings: KernelspecSettings, token: str | None) -> KernelSandbox:
    limits = {"memory_mb": settings.memory_mb}
    request = build_request(
        SandboxRequest, image=settings.image, limits=limits, data=settings.data, metadata={"origin": "kernelspec"}
    )
    if settings.url:
        return await _open_remote(settings.url, token or "", settings, request)
    return await _open_embedded(settings.backend, request)


async def _open_embedded(backend: str, request: SandboxRequest) -> KernelSandbox:
    from firecell._backends.registry import open_backend
    from firecell._config import config_path, load_config
    from firecell._manager.manager import Manager
    from firecell._sdk.embedded import EmbeddedConnection

    async def open_manager() -> Manager:
        data_dir = Path(name) if (name := os.environ.get("FIRECELL_DATA_DIR")) else None
        config = load_config(config_path())
        started = await open_backend(backend, data_dir, config.limits.require_hard)
        opened = Manager(started, data_dir=data_dir, config=config)
        background_loop().at_exit(opened.close)
        return opened

    manager = await background_loop().shared(("kernels", backend), open_manager)
    sandbox = await manager.create(request, is_jupyters=True, if_unclaimed=manager.destroy_soon)
    return KernelSandbox(EmbeddedConnection(manager, sandbox.id), sandbox.attach())


async def _open_remote(url: str, token: str, settings: KernelspecSettings, request: SandboxRequest) -> KernelSandbox:
    from firecell._provisioner.gateway_channel import GatewayChannel
    from firecell._sdk.remote import Gateway

    connection = await (await Gateway.at(url, token, settings.ca_file)).create(request, settings.backend)
    try:
        return KernelSandbox(connection, await GatewayChannel.open(connection, url, token, settings.ca_file))
    except BaseException as error:
        await operations.leave(connection, error)
        raise


async def check_settings(settings: KernelspecSettings, token: str | None) -> str:
    """Start and destroy a sandbox, so that a wrong setting shows now and not in a notebook. Return its backend."""
    connection, link = await open_sandbox(settings, token)
    try:
        return (await connection.info()).backend
    finally:
        link.close()
        await operations.destroy(connection)
