"""The drivers of sandboxes that this process runs itself, with one manager for each backend and configuration."""

import os
from collections import defaultdict
from pathlib import Path

from firecell._backends.registry import open_backend
from firecell._config import config_path, load_config
from firecell._manager.manager import Manager
from firecell._models.sandboxes import SandboxRequest
from firecell._sdk.embedded.sandbox import EmbeddedSandbox, owning_driver
from firecell._sdk.loop import BackgroundLoop, background_loop

__all__ = ["EmbeddedSandbox", "create", "shared_manager"]

_managers: defaultdict[BackgroundLoop, list[Manager]] = defaultdict(list)


async def create(backend_name: str, request: SandboxRequest) -> EmbeddedSandbox:
    managers = _managers[background_loop()]
    # A checkpoint of `Sandbox(backend="process")` serves `Sandbox()` too, and the other way round.
    holders = (one for one in managers if request.checkpoint and request.checkpoint in one.checkpoints)
    manager = next((one for one in holders if backend_name in ("auto", one.backend.name)), None)
    manager = manager or await shared_manager(backend_name, is_lazy=bool(request.image))
    return owning_driver(manager, await manager.create(request, if_unclaimed=manager.destroy_soon))


async def shared_manager(backend_name: str, is_lazy: bool = False) -> Manager:
    """Return this process's manager for a backend and the environment's settings, opening it on first use."""
    loop = background_loop()
    data_dir = Path(name) if (name := os.environ.get("FIRECELL_DATA_DIR")) else None
    config_file = config_path()

    async def open_manager() -> Manager:
        config = load_config(config_file)
        backend = await open_backend(backend_name, data_dir, config.limits.require_hard, is_lazy=is_lazy)
        manager = Manager(backend, data_dir=data_dir, config=config)
        loop.at_exit(manager.close)
        _managers[loop].append(manager)
        return manager

    return await loop.shared((backend_name, data_dir, config_file), open_manager)
