"""Clients with a tenant's key, and a walk over every route that a gateway has."""

import re
from unittest import mock

import httpx
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from firecell_gateway import _v1
from firecell_gateway._application import build_application
from firecell_gateway._jupyter.channels import ChannelsSocket
from firecell_gateway._v1.command_socket import CommandSocket
from firecell_gateway._web.access import Audience
from firecell_gateway._web.handler import Handler
from support.jupyter import Client

SECRET = "what-only-its-owner-may-see"
MISSING = {
    "id": "sb" + "0" * 20,
    "kernel": "00000000-0000-4000-8000-000000000000",
    "checkpoint": "cp" + "0" * 20,
    "execution": "0" * 32,
    "command": "cm" + "0" * 20,
    "key": "fct" + "0" * 16,
}
# The least that each route takes, so that what refuses a stranger is never the check of the body.
_BODIES = {
    "run_cell": {"code": "trespassed = True"},
    "run_command": {"command": "rm secret.txt"},
    "signal_command": {"signal": "SIGKILL"},
    "e2b_set_timeout": {"timeout": 1},
    "update_sandbox": {"ttl": 1},
    "make_link": {"port": 8000},
    "install_packages": {"requirements": ["./secret.txt"]},
    "move_file": {"source": "secret.txt", "destination": "moved.txt"},
    "roll_back": {"checkpoint": "saved"},
}


def client(gateway, token):
    headers = {"Authorization": f"Bearer {token}"}
    return httpx.Client(base_url=gateway.url, headers=headers, timeout=90, trust_env=False)


def made(response):
    assert response.is_success, response.text
    return response.json()


def new_key(gateway, tenant, **request):
    return made(gateway.http.post("/v1/keys", json={"tenant": tenant, **request}))


def populated(http):
    """Create a sandbox with one of each thing that a route can name. Return their ids by route parameter."""
    box = made(http.post("/v1/sandboxes", json={"metadata": {"name": SECRET}}))
    path = f"/v1/sandboxes/{box['id']}"
    cell = made(http.post(f"{path}/executions", json={"code": f"open('secret.txt', 'w').write({SECRET!r})"}))
    return {
        "id": box["id"],
        "kernel": box["kernel_id"],
        "checkpoint": made(http.post(f"{path}/checkpoints", json={"name": "saved"}))["id"],
        "execution": cell["id"],
        "command": made(http.post(f"{path}/commands", json={"command": f"echo {SECRET}"}))["id"],
        "key": made(http.post(f"{path}/tokens", json={"name": SECRET}))["id"],
    }


def registered_routes():
    routes = []
    for rule in build_application(mock.Mock(), mock.Mock(), mock.Mock(), _v1.ROUTES, mock.Mock()).wildcard_router.rules:
        if rule.target not in (ChannelsSocket, CommandSocket):
            assert issubclass(rule.target, Handler), f"the walk does not know how to try {rule.target}"
            routes += rule.target_kwargs["routes"].values()
    return routes


def ask(http, route, names, body=None):
    values = {"path": "secret.txt", "name": names["id"], **names}
    path = re.sub(r"{(\w+)}", lambda found: values.get(found[1], "0"), route.path)
    query = {"sandbox": names["id"]} if "sandbox" in getattr(route.query, "__struct_fields__", ()) else None
    token = http.headers["Authorization"].removeprefix("Bearer ")
    headers = {"X-API-Key": token, "X-Access-Token": token, "E2b-Sandbox-Id": names["id"]} if is_e2bs(route) else None
    json = body or _BODIES.get(route.action.__name__)
    return http.request(route.method, path, params=query, json=json, headers=headers)


def is_e2bs(route):
    return route.action.__name__.startswith("e2b_")


def handshake(gateway, token, kernel):
    try:
        with Client(gateway, kernel, token=token):
            return 101, ""
    except InvalidStatus as refusal:
        return refusal.response.status_code, refusal.response.body.decode()


def command_socket(gateway, token, names, query=""):
    address = f"ws://127.0.0.1:{gateway.port}/v1/sandboxes/{names['id']}/commands/{names['command']}/socket"
    return connect(f"{address}?token={token}{query}", proxy=None)


def _refusal_of_socket(gateway, token, names):
    try:
        command_socket(gateway, token, names).close()
    except InvalidStatus as refusal:
        return refusal.response.status_code, refusal.response.body.decode()
    return 101, ""


def assert_hidden(gateway, token, names):
    """Assert that, to this token, every route answers for `names` as for things that never existed."""

    def blurred(text):
        for name, value in names.items():
            text = text.replace(value, MISSING[name])
        return text

    # These name their target in the body.
    bodies = {
        "create_sandbox": lambda ids: {"checkpoint": ids["checkpoint"]},
        "e2b_create": lambda ids: {"templateID": ids["checkpoint"]},
        "start_kernel": lambda ids: {"name": ids["id"]},
    }
    with client(gateway, token) as http:
        for route in registered_routes():
            body = bodies.get(route.action.__name__, lambda _: None)
            real, missing = (ask(http, route, ids, body(ids)) for ids in (names, MISSING))
            seen = (route.method, route.path, real.status_code, real.text[:300])
            if route.method == "GET" and "{" not in route.path and real.is_success:
                assert not any(value in real.text for value in (SECRET, *names.values())), seen
            else:
                # To E2B's clients a sandbox that is gone is 502, and a template that is no snapshot names an image.
                also = (400,) if route.action.__name__ == "e2b_create" else (502,) if is_e2bs(route) else ()
                assert real.status_code in (403, 404, *also), seen
                assert blurred(real.text) == missing.text, seen
            assert real.status_code == missing.status_code, seen
            assert route.audience is not Audience.OPERATOR or real.status_code == 403, seen
    status, text = _refusal_of_socket(gateway, token, names)
    assert (status, blurred(text)) == (404, _refusal_of_socket(gateway, token, MISSING)[1])
    status, text = handshake(gateway, token, names["kernel"])
    assert (status, blurred(text)) == (404, handshake(gateway, token, MISSING["kernel"])[1])
