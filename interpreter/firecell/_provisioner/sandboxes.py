"""Open the sandbox that a kernelspec asks for, embedded or on a gateway."""

from typing import NamedTuple, Protocol

from firecell._messaging.envelopes import Envelope
from firecell._models.parsing import build_request
from firecell._models.sandboxes import SandboxRequest
from firecell._provisioner.settings import KernelspecSettings
from firecell._sdk.drivers import SandboxDriver, destroy


class KernelChannel(Protocol):
    """A channel for whole messages to and from the kernel, embedded or on a gateway."""

    end_reason: str | None

    async def send(self, envelope: Envelope) -> None: ...

    async def receive(self) -> Envelope | None: ...

    def close(self) -> None: ...


class KernelSandbox(NamedTuple):
    driver: SandboxDriver
    channel: KernelChannel


async def open_sandbox(settings: KernelspecSettings, token: str | None) -> KernelSandbox:
    limits = {"memory_mb": settings.memory_mb}
    request = build_request(
        SandboxRequest,
        image=settings.image,
        limits=limits,
        data=settings.data,
        root=settings.root,
        metadata={"origin": "kernelspec"},
    )
    if settings.url:
        return await _open_remote(settings.url, token or "", settings, request)
    return await _open_embedded(settings.backend, request)


async def _open_embedded(backend: str, request: SandboxRequest) -> KernelSandbox:
    from firecell._sdk.embedded import EmbeddedSandbox, shared_manager

    manager = await shared_manager(backend)
    sandbox = await manager.create(request, is_jupyters=True, if_unclaimed=manager.destroy_soon)
    return KernelSandbox(EmbeddedSandbox(manager, sandbox.id), sandbox.attach())


async def _open_remote(url: str, token: str, settings: KernelspecSettings, request: SandboxRequest) -> KernelSandbox:
    from firecell._provisioner.gateway_channel import GatewayChannel
    from firecell._sdk.remote import GatewayClient, RemoteSandbox

    driver = await RemoteSandbox.create(
        await GatewayClient.open(url, token, settings.ca_file), request, settings.backend
    )
    try:
        return KernelSandbox(driver, await GatewayChannel.open(driver, url, token, settings.ca_file))
    except BaseException as error:
        await destroy(driver, after=error)
        raise


async def check_settings(settings: KernelspecSettings, token: str | None) -> str:
    """Start and destroy a sandbox, so that a wrong setting shows now and not in a notebook. Return its backend."""
    driver, channel = await open_sandbox(settings, token)
    try:
        return (await driver.info()).backend
    finally:
        channel.close()
        await destroy(driver)
