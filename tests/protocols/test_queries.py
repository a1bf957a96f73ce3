"""Under /v1, no query parameter is passed over."""

import re

import pytest
from websockets.exceptions import InvalidStatus

from support import TOKEN
from support.tenant import client, command_socket, made, new_key, populated, registered_routes


@pytest.fixture
def names(gateway):
    yield (names := populated(gateway.http))
    gateway.http.delete(f"/v1/checkpoints/{names['checkpoint']}")
    assert gateway.http.delete(f"/v1/sandboxes/{names['id']}").is_success


def test_every_route_but_a_ports_refuses_a_parameter_that_is_unknown_or_repeated(gateway, names):
    routes = [route for route in registered_routes() if route.path.startswith("/v1/") and "/ports/" not in route.path]
    assert len(routes) > 50
    for route in routes:
        path = re.sub(r"{(\w+)}", lambda found: names.get(found[1], "secret.txt"), route.path)
        queries = {"dry_run=1": "dry_run", "dry_run": "dry_run"}
        queries |= {f"{name}=1&{name}=1": "more than once" for name in getattr(route.query, "__struct_fields__", ())}
        for query, cause in queries.items():
            response = gateway.http.request(route.method, f"{path}?{query}")
            assert (response.status_code, cause in response.text) == (400, True), (route.method, path, query)
    assert gateway.http.get(f"/v1/sandboxes/{names['id']}/ports/9/?any=1&any=2").status_code == 502


@pytest.mark.parametrize("query", ["&dry_run=1", "&after=0&after=1"])
def test_a_websocket_refuses_them_too(gateway, names, query):
    with pytest.raises(InvalidStatus, match="400"):
        command_socket(gateway, TOKEN, names, query)


def test_sandboxes_are_listed_by_tenant_within_what_the_caller_may_see(gateway, names):
    def listed(http, tenant):
        return [one["id"] for one in made(http.get("/v1/sandboxes", params={"tenant": tenant}))]

    key = new_key(gateway, "lister")
    with client(gateway, key["token"]) as http:
        own = made(http.post("/v1/sandboxes"))["id"]
        assert (listed(gateway.http, "lister"), listed(gateway.http, "nobody")) == ([own], [])
        assert (listed(http, "lister"), listed(http, "default")) == ([own], [])
        http.delete(f"/v1/sandboxes/{own}")
    gateway.http.delete(f"/v1/keys/{key['id']}")
