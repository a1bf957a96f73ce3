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
from firecell._cli.signals import ending_signals
from firecell._config import Config
from firecell._core.manager import Manager
from firecell._store.keeper import Keeper
from firecell._store.keyring import Keyring
from firecell._store.recovery import Tenure
from firecell._store.store import Store, open_store
from firecell_gateway._access import Access
from firecell_gateway._handler import Route
from firecell_gateway._jupyter.kernels import Kernels


def stop_on_signals(stop: asyncio.Event) -> None:
    for number in (signal.SIGINT, *ending_signals()):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)


@dataclass(frozen=True, kw_only=True)
class Site:
    """The defaults are one machine's."""

    watch_for_stop: Callable[[asyncio.Event], None] = stop_on_signals
    open_store: Callable[[Path, str], AbstractAsyncContextManager[Store]] = open_store
    keeper: Callable[[Store, Backend, int | None], Keeper] = Keeper
    manager: Callable[..., Manager] = Manager
    tenure: Callable[[Store, Keeper, Manager], Tenure] = Tenure
    keyring: Callable[..., Keyring] = Keyring
    access: Callable[[Keyring, Config], Access] = Access
    routes: Callable[[list[Route]], list[Route]] = list
    entrance: Callable[[Application, Kernels], HTTPServerConnectionDelegate] = lambda application, _: application
    # In place of the announcement on standard output.
    on_listening: Callable[[str], None] | None = None
