"""`firecell kernel`: install or remove a kernelspec, and be the program that it starts."""

import argparse
import asyncio
import getpass
import importlib.util
import json
import os
import sys
from urllib.parse import urlsplit

from firecell._errors import BackendUnavailable, InvalidRequest, Unauthorized

# jupyter_client is no sign of a client, because firecell itself needs it.
_CLIENTS = ("jupyter_server", "jupyter_console", "nbclient", "qtconsole")


def main(arguments: argparse.Namespace) -> int:
    if os.name != "posix":
        raise BackendUnavailable("these kernels need Unix sockets; from here, use `jupyter lab --gateway-url`")
    {"install": _install, "rm": _remove, "launch": _launch}[arguments.action](arguments)
    return 0


def _install(arguments: argparse.Namespace) -> None:
    from firecell._provisioner import kernelspecs
    from firecell._provisioner.sandboxes import check_settings
    from firecell._provisioner.settings import KernelspecSettings
    from firecell._provisioner.upload_allowlist import DEFAULT_OFFER, split_pattern
    from firecell._sdk.loop import background_loop
    from firecell._sdk.remote.tls import chosen_ca_file

    folder = kernelspecs.spec_folder(arguments.name, arguments.prefix)
    offers = list(dict.fromkeys([DEFAULT_OFFER, *("/".join(split_pattern(offer)) or "." for offer in arguments.offer)]))
    url = arguments.url or (None if arguments.backend else os.environ.get("FIRECELL_URL")) or None
    place = _host_of(url) if url else None
    token = _token() if url else None
    backend = arguments.backend or os.environ.get("FIRECELL_BACKEND") or "auto"
    settings = KernelspecSettings(
        url=url,
        ca_file=chosen_ca_file(arguments.ca_file) if url else None,
        backend=backend,
        memory_mb=arguments.memory_mb,
        image=arguments.image,
        root=arguments.root,
        data=arguments.data,
        offers=offers,
        trust_output=arguments.trust_output,
    )
    backend_used = background_loop().wait(check_settings(settings, token))

    display_name = arguments.display_name or f"Python 3 (firecell{f' at {place}' if place else ''})"
    with_provisioner = arguments.provisioner
    if with_provisioner is None:
        with_provisioner = any(map(importlib.util.find_spec, _CLIENTS))
    kernelspecs.install(folder, display_name, settings, token, with_provisioner)
    if arguments.json:
        print(json.dumps({"installed": str(folder), "url": url, "backend": backend_used, "offers": offers}))
        return
    print(f"Installed the kernel {folder.name} in {folder}")
    print(f"It runs {f'at {place}' if place else 'on this machine'}, on the {backend_used} backend.")
    print(f"A cell may %upload these from its notebook's folder: {', '.join(offers)}")
    if settings.trust_output:
        print("Its output may run script in JupyterLab, and so reach any file that Jupyter can.")
    if with_provisioner:
        print("A Jupyter that is installed without firecell will not list it; for that, add --no-provisioner.")


def _host_of(url: str) -> str:
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise InvalidRequest(f"the gateway's url cannot be read: {error}") from None
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise InvalidRequest("the gateway's url is stored for all to read, so it may have no password or query")
    return parts.netloc


def _token() -> str:
    token = os.environ.get("FIRECELL_TOKEN", "").strip()
    if not token and sys.stdin.isatty():
        token = getpass.getpass("The gateway's token: ").strip()
    if not token:
        raise Unauthorized("a gateway needs its token: set FIRECELL_TOKEN")
    return token


def _remove(arguments: argparse.Namespace) -> None:
    from firecell._provisioner import kernelspecs

    kernelspecs.remove(folder := kernelspecs.spec_folder(arguments.name, arguments.prefix))
    print(json.dumps({"removed": str(folder)}) if arguments.json else f"Removed {folder}")


def _launch(arguments: argparse.Namespace) -> None:
    from firecell._provisioner.launcher import launch

    def note(text: str) -> None:
        print(f"firecell: {text}", file=sys.stderr, flush=True)

    asyncio.run(launch(arguments.kernelspec, arguments.connection_file, note))
