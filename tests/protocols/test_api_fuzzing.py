"""Requests that schemathesis makes from /openapi.json, valid and not. FIRECELL_FUZZ_EXAMPLES makes a run longer."""

import io
import os
import tarfile

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from support import TOKEN, Gateway
from support.tenant import is_e2bs, made, populated, registered_routes

EXAMPLES = int(os.environ.get("FIRECELL_FUZZ_EXAMPLES", 3))
# No generated policy can open any host, and no generated size can burden the machine.
CONFIG = """
[network]
permit = []

[quotas.tenants.default]
sandboxes = 2
memory_mb = 4096
snapshots = 3
"""
CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
    checks.negative_data_rejection,
]
# A port's reply is the app's own, and a generated requirement could name any host.
LEFT_OUT = ("kernel", "/ports/", "/packages")
DOCUMENTED = [one for one in registered_routes() if not is_e2bs(one)]
OPERATIONS = [(one.method, one.path) for one in DOCUMENTED if not any(part in one.path for part in LEFT_OUT)]


@st.composite
def archives(draw):
    """A real one with odd names and kinds, which may then be cut short."""
    names = st.text(st.sampled_from("ab./\\ \n\xe9"), max_size=8)
    kinds = st.sampled_from([tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode=draw(st.sampled_from(["w", "w:gz"]))) as archive:
        for name, kind, link in draw(st.lists(st.tuples(names, kinds, names), max_size=4)):
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, link
            archive.addfile(member)
    return packed.getvalue()[: draw(st.none() | st.integers(0, 2048))]


schemathesis.openapi.media_type("application/x-tar", archives())


class Target:
    """A gateway with real things for the paths to name, since a generated id would get no further than a 404."""

    def __init__(self, gateway):
        self.gateway = gateway
        self.schema = schemathesis.openapi.from_dict(gateway.http.get("/openapi.json").json())
        self._furnish()

    def send(self, case):
        case.path_parameters.update({name: self.names[name] for name in case.path_parameters.keys() & self.names})
        if case.path.endswith("/watch"):
            # The reply for a folder that exists has no end.
            case.query = {**(case.query or {}), "path": f"absent/{(case.query or {}).get('path', '')}"}
        response = case.call(self.gateway.url, headers={"Authorization": f"Bearer {TOKEN}"}, timeout=60)
        case.validate_response(response, checks=CHECKS)
        if response.status_code == 201 and case.path in ("/v1/sandboxes", "/v1/sandboxes/{id}/fork"):
            self._delete("sandboxes", but=self.names["id"])
        elif response.status_code < 300 and case.method != "GET":
            self._mend()

    def _mend(self):
        http, path = self.gateway.http, f"/v1/sandboxes/{self.names['id']}"
        self._delete("checkpoints", but=self.names["checkpoint"])
        if not (http.patch(path, json={"ttl": 3600}).is_success and made(http.get("/v1/checkpoints"))):
            self._delete("sandboxes")
            self._delete("checkpoints")
            self._furnish()

    def _furnish(self):
        http = self.gateway.http
        self.names = populated(http)
        code = {"code": "import pandas as pd; pd.DataFrame({'a': range(5)})"}
        (shown,) = made(http.post(f"/v1/sandboxes/{self.names['id']}/executions", json=code))["results"]
        self.names["handle"] = shown["table"]["handle"]

    def _delete(self, kind, but=None):
        for one in made(self.gateway.http.get(f"/v1/{kind}")):
            if one["id"] != but:
                self.gateway.http.delete(f"/v1/{kind}/{one['id']}")


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzzing")
    (config := folder / "firecell.toml").write_text(CONFIG)
    with Gateway(folder, "--backend=process", "--pool=0", f"--config={config}") as gateway:
        assert gateway.http.post("/v1/sandboxes", json={"network": {"allow": ["host.invalid"]}}).status_code == 403
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("no_proxy", "127.0.0.1")
            patch.chdir(folder)
            yield Target(gateway)


@pytest.mark.parametrize(("method", "path"), OPERATIONS)
def test_no_request_gets_an_answer_that_the_document_does_not_allow(target, method, path):
    operation = target.schema[path][method]
    takes_input = operation.body or operation.query
    examples = EXAMPLES if takes_input or "{path}" in path else 1
    for mode in GenerationMode if takes_input else [GenerationMode.POSITIVE]:

        @settings(max_examples=examples, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
        @given(operation.as_strategy(generation_mode=mode))
        def send(case):
            target.send(case)

        send()


@pytest.mark.parametrize("method", ["OPTIONS", "TRACE"])
def test_another_method_is_told_which_are_allowed(target, method):
    for path in {path for _, path in OPERATIONS}:
        refusal = target.gateway.http.request(method, path)
        allowed = {one for one, its_path in OPERATIONS if its_path == path}
        assert (refusal.status_code, set(refusal.headers["Allow"].split(", "))) == (405, allowed)
