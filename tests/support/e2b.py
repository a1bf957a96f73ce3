"""E2B's own SDKs, pointed at a gateway on loopback and at nothing else."""

import contextlib
import os

import pytest

from support import TOKEN


def environment_for(gateway, key=TOKEN):
    urls = {"E2B_API_URL": gateway.url, "E2B_SANDBOX_URL": gateway.url}
    return urls | {"E2B_API_KEY": key, "E2B_DOMAIN": f"localhost:{gateway.port}"}


@contextlib.contextmanager
def pointed_at(gateway, key=TOKEN):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("E2B_") or name.lower().endswith("_proxy")]:
            patch.delenv(name)
        for name, value in environment_for(gateway, key).items():
            patch.setenv(name, value)
        yield


def info_of(gateway, sandbox):
    """Return the sandbox as /v1 describes it."""
    return gateway.http.get(f"/v1/sandboxes/{sandbox.sandbox_id}").json()
