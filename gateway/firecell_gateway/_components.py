"""The parts of a gateway that a cluster's worker replaces with its own."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path

from tornado.httputil import HTTPServerConnectionDelegate
from tornado.web import Application

from firecell._backends.base import Backend
from firecell._config import Config
from firecell._manager.manager import Manager
from firecell._store.journal import StoreJournal
from firecell._store.keyring import Keyring
from firecell._store.recovery import Lifespan
from firecell._store.store import Store, open_store
from firecell._util.signals import termination_signals
from firecell_gateway._jupyter.kernels import KernelRegistry
from firecell_gateway._web.access import AccessControl
from firecell_gateway._web.handler import Route


def stop_on_signals(stop: asyncio.Event) -> None:
    for number in (signal.SIGINT, *termination_signals()):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)


@dataclass(frozen=True, kw_only=True)
class Components:
    """The factories from which `serve` builds a gateway. The defaults are one machine's."""

    watch_for_stop: Callable[[asyncio.Event], None] = stop_on_signals
    open_store: Callable[[Path, str], AbstractAsyncContextManager[Store]] = open_store
    journal: Callable[[Store, Backend, int | None], StoreJournal] = StoreJournal
    manager: Callable[..., Manager] = Manager
    lifespan: Callable[[Store, StoreJournal, Manager], Lifespan] = Lifespan
    keyring: Callable[..., Keyring] = Keyring
    access: Callable[[Keyring, Config], AccessControl] = AccessControl
    routes: Callable[[list[Route]], list[Route]] = list
    delegate: Callable[[Application, KernelRegistry], HTTPServerConnectionDelegate] = lambda application, _: application
    # In place of the announcement on standard output.
    on_listening: Callable[[str], None] | None = None
